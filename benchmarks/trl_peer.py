"""One epoch of TRL's DPOTrainer, for `against_trl`."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

from benchmarks.turns import Clock
from privray.models.source import find_model
from privray.models.tokenizing import load_tokenizer


def settings_for(peer: str, batch_size: int) -> dict[str, Any]:
    """`trl-8` runs 8 pairs a pass, and `trl-8-grouped` takes those of like length together."""
    _, count, *grouped = peer.split("-")
    return {
        "per_device_train_batch_size": int(count),
        "gradient_accumulation_steps": batch_size // int(count),
        "precompute_ref_log_probs": True,
        # It does not group this pass, and on a CPU padding costs more than batching saves.
        "precompute_ref_batch_size": int(count) if torch.cuda.is_available() else 1,
    } | ({"train_sampling_strategy": "group_by_length"} if grouped else {})


class _Turns(TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self._clock, self._turn = clock, ExitStack()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._turn.enter_context(self._clock.turn("steps"))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._turn.close()


def train(data: Path, model: str, settings: dict[str, Any], clock: Clock) -> dict[str, float]:
    class TimedTrainer(DPOTrainer):
        """TRL precomputes the reference in its constructor, beside work that is not counted."""

        def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Any:
            with clock.turn("reference"):
                return super()._precompute_ref_logps(*arguments, **options)

    on_gpu, source = torch.cuda.is_available(), find_model(model)
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            output_dir=folder,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            num_train_epochs=1,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        trainer = TimedTrainer(
            AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32),
            args=config,
            train_dataset=Dataset.from_json(str(data), cache_dir=folder),
            processing_class=load_tokenizer(source),
            callbacks=[_Turns(clock)],
        )
        trainer.remove_callback(PrinterCallback)
        if config.train_sampling_strategy == "group_by_length":
            trainer.train_dataset = trainer.train_dataset.map(
                lambda row: {"length": len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))}
            )
            trainer.args.remove_unused_columns = False
        trainer.train()
    return clock.figures
