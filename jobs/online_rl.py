"""Train a policy on private rewards with TRL's GRPO. It spends no privacy, and needs `pip install trl`.

python jobs/online_rl.py REWARD_RUN --prompts PUBLIC --model M --out DIR
python jobs/online_rl.py SYNTHETIC --model M --out DIR
"""

import argparse
import os
from pathlib import Path

import privray
from privray.data.prompts import read_prompts
from privray.privacy.receipt import read_receipt


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rewards", type=Path, help="a folder that `privray fit-reward` or `privray synth` wrote")
    parser.add_argument("--prompts", help="a file of public prompts (default: those of the synthetic pairs)")
    parser.add_argument("--model", required=True, help="a hub name or a folder, with a chat template")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--prompts-per-step", type=int, default=4)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--beta", type=float, default=0.04, help="the KL penalty, which limits reward hacking")
    options = parser.parse_args(argv)
    if not options.prompts and not read_receipt(options.rewards).facts.synthesis:
        parser.error("a reward model needs --prompts, which must be public: the policy may repeat them")

    # The libraries read this at import.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from datasets import Dataset, load_dataset
    from trl import GRPOConfig, GRPOTrainer

    rewards, has_gpu = privray.rewards(options.rewards), torch.cuda.is_available()
    if options.prompts:
        chats = read_prompts(options.prompts, None).conversations
        prompts = Dataset.from_dict({"prompt": [[{"role": r, "content": text} for r, text in chat] for chat in chats]})
    else:
        prompts = load_dataset("parquet", data_dir=str(options.rewards / "pairs"), split="train")
    config = GRPOConfig(
        output_dir=str(options.out),
        max_steps=options.steps,
        num_generations=options.generations,
        per_device_train_batch_size=options.generations * options.prompts_per_step,
        max_completion_length=options.max_new_tokens,
        learning_rate=options.learning_rate,
        beta=options.beta,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        gradient_checkpointing=has_gpu,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(options.model, rewards, config, train_dataset=prompts.select_columns("prompt"))
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        rewards.write_receipt(options.out, model=options.model)


if __name__ == "__main__":
    main()
