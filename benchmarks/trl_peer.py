"""Train with TRL's DPOTrainer for one epoch, and print its seconds and peak memory. Run by `against_trl`."""

import json
import os
import sys
import tempfile
import time
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from privray.models.source import find_model
from privray.models.tokenizing import load_tokenizer
from privray.training.metrics import peak_memory


class TimedTrainer(DPOTrainer):
    """TRL precomputes the reference in its constructor, beside work that is not counted."""

    reference_seconds = 0.0

    def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments, **options)
        self.reference_seconds += time.perf_counter() - started
        return dataset


def main(data: str, model_name: str, settings: dict[str, Any]) -> None:
    on_gpu, source = torch.cuda.is_available(), find_model(model_name)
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
            **settings,
        )
        trainer = TimedTrainer(
            AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32),
            args=config,
            train_dataset=Dataset.from_json(data, cache_dir=folder),
            processing_class=load_tokenizer(source),
        )
        if config.train_sampling_strategy == "group_by_length":
            trainer.train_dataset = trainer.train_dataset.map(
                lambda row: {"length": len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))}
            )
            trainer.args.remove_unused_columns = False
        started = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - started + trainer.reference_seconds
    print(json.dumps({"seconds": seconds, "peak_memory_bytes": peak_memory(on_gpu)}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
