"""The manual's recipe for GRPO, run as it is printed."""

import re

from datasets import Dataset
from trl import GRPOConfig

from tests.helpers import ROOT, chat


def follow_recipe(reward, model, folder, steps, tokens, rate):
    [recipe] = re.findall(r"```python\n(from trl import GRPO.*?)```", (ROOT / "docs/rewards.md").read_text(), re.S)
    sizes = {"num_generations": 8, "per_device_train_batch_size": 32, "max_completion_length": tokens}
    on_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = GRPOConfig(str(folder / "work"), max_steps=steps, learning_rate=rate, beta=0.04, **sizes, **on_cpu)
    prompts = Dataset.from_dict({"prompt": [chat(f"public question {n}") for n in range(8)]})
    names = {"MODEL": str(model), "reward": reward, "config": config, "prompts": prompts}
    exec(recipe.replace('"policy"', repr(str(folder / "policy"))), names)
