"""Save a sharded model as transformers or peft would, without any worker holding it whole."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from privray.models.loading import on_disk, save_whole
from privray.models.sharding import ShardedModel, whole
from privray.models.source import copy_processor
from privray.models.tokenizing import PairEncoder
from privray.models.vision import put_back
from privray.runtime.locations import written_here
from privray.runtime.storage import staged


@torch.no_grad()
def export(model: ShardedModel, tokenizer: Any, folder: Path) -> None:
    """Weights are saved in the precision they ran in, so the reloaded model is the one that was trained."""
    inner, causal_lm = model.policy.model, model.policy.causal_lm
    is_adapter = inner is not causal_lm
    dtype = torch.float32 if is_adapter else model.dtype
    in_training = dict(inner.named_parameters())
    with put_back(causal_lm), ExitStack() as held:
        if model.rank == 0:
            stage = held.enter_context(written_here(held.enter_context(staged(folder))))
            spill = held.enter_context(tempfile.TemporaryDirectory(dir=stage))
        # What was set aside is whole on every worker, and is saved as it came.
        state = {name: weight for name, weight in inner.named_parameters() if name not in in_training}
        for name, weight in (model.trainable if is_adapter else in_training).items():
            tensor = whole(weight)
            if model.rank == 0:
                tensor = tensor.to("cpu", dtype)
                state[name] = on_disk(tensor, Path(spill, name)) if model.workers > 1 else tensor

        def write() -> None:
            if generation := getattr(causal_lm, "generation_config", None):
                # It was trained to end a response as the chat template does, which a base model's settings may lack.
                ends = [*np.atleast_1d(generation.eos_token_id).tolist(), *PairEncoder(tokenizer, 8).end_tokens]
                generation.eos_token_id = list(dict.fromkeys(end for end in ends if end is not None))
                if is_adapter:
                    generation.save_pretrained(stage)
            if is_adapter:
                inner.save_pretrained(stage, state_dict=state, save_embedding_layers=False)
            else:
                save_whole(inner, state, dtype, stage)
            tokenizer.save_pretrained(stage)
            copy_processor(Path(tokenizer.name_or_path), stage)
            # This syncs or uploads the folder, which can take as long again.
            held.close()

        model.wait_for_first(write)
