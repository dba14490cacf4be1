"""A trained model to measure, behind `privray serve`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from privray.data.pairs import Comparison
from privray.evaluation.samples import Sample, towards_winner
from privray.evaluation.subjects import Scores
from privray.generation.protocols import ResponseSettings
from privray.generation.remote import Endpoint, as_messages, in_parallel
from privray.models.source import ModelSource, find_model
from privray.privacy.receipt import Receipt
from privray.runtime.errors import InputError


class Served:
    def __init__(self, url: str, model: str | None) -> None:
        self._server = Endpoint.open(url, model, "PRIVRAY_TOKEN", "--served-model")
        self.models = self._server.models()
        if self._server.model not in self.models:
            served = ", ".join(self.models[:5]) or "nothing"
            raise InputError(f"{self._server.url} serves {served}; give --served-model")
        self.name = f"{self._server.model} at {self._server.url}"
        self.receipt = Receipt.model_validate(self._server.call(f"models/{quote(self._server.model)}/receipt"))

    def scores(self, sample: Sample) -> Scores:
        def ask(text: Comparison) -> Any:
            body = {"model": self._server.model, "prompt": as_messages(text.prompt), "responses": text.responses}
            return self._server.call("score", body)

        replies = in_parallel(ask, sample)
        policy, reference, rewards = (
            towards_winner(np.array([[one[name] for one in reply["data"]] for reply in replies]), sample.second_won)
            for name in ("logprob", "reference_logprob", "reward")
        )
        return Scores(policy, reference, rewards)

    def answer(self, sample: Sample, sampling: ResponseSettings, file: Path, model: str | None = None) -> None:
        server, most = replace(self._server, model=model or self._server.model), sampling.max_new_tokens or 256

        def ask(item: tuple[int, Comparison]) -> str:
            return server.chat(item[1].prompt, most, temperature=sampling.temperature, seed=item[0])[0][0].text.strip()

        file.write_text(json.dumps(in_parallel(ask, enumerate(sample))))

    @property
    def base(self) -> ModelSource:
        assert self.receipt.base_model
        return find_model(self.receipt.base_model.name, self.receipt.base_model.revision)

    @property
    def reference(self) -> ModelSource:
        """For answers, which the server gives only for the models that it lists."""
        if self.receipt.training.sft:
            raise InputError(f"the reference of {self.name} gives no answers; name an opponent with --against")
        return self.base
