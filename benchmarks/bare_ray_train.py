"""The least that a Ray Train script does before its first step. Run by `startup`."""

import sys
import tempfile
from pathlib import Path

from privray.runtime.cluster import connect
from privray.training.progress import Progress, showing


def work(config: dict[str, str]) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
    torch.optim.AdamW(model.parameters())
    Progress(Path(config["progress"])).report("dpo", 0, 1)


if __name__ == "__main__":
    # The same private Ray as the command's: a default one would try to phone home.
    connect()
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    with tempfile.TemporaryDirectory() as folder, showing(Path(folder, "progress")):
        TorchTrainer(
            work,
            train_loop_config={"model": sys.argv[1], "progress": f"{folder}/progress"},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(storage_path=folder),
        ).fit()
