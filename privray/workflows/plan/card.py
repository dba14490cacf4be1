"""`privray plan --model`: which ways of training fit a GPU of a given size. No weights are downloaded."""

from typing import Any

from privray.models.lora import DEFAULT_RANK
from privray.runtime.placement import Workers
from privray.training.memory import ModelSize, is_tight
from privray.workflows.model_config import read_config
from privray.workflows.plan.options import PlanOptions

# By its name: its flags, its LoRA rank, and whether it is quantized.
_WAYS = {
    "every weight": ([], 0, False),
    "LoRA": (["--lora"], DEFAULT_RANK, False),
    "QLoRA": (["--quantize nf4"], DEFAULT_RANK, True),
}
# The driver and the allocator's fragments take the rest.
_USABLE = 0.9
# A pass holds at least one pair, which at the default --max-length may be this long.
_FEWEST_TOKENS = 2048
_MOST_GPUS = 512


def run(options: PlanOptions) -> list[dict[str, Any]]:
    assert options.model and options.gpu_memory
    config, room = read_config(options.model, options.revision), int(options.gpu_memory * 2**30)
    size, gpus = ModelSize.of(config), options.workers or 1
    # DP-SGD's pass is one pair, whatever --row-tokens is.
    usual = _FEWEST_TOKENS if options.privacy_method.protects_text else Workers(gpus, 1, room).row_tokens
    # From `align`'s own choice down to the thriftiest, with the flags that ask for each.
    settings: list[tuple[int, bool, list[str]]] = [(usual, is_tight(config.get_text_config(), usual, room), [])]
    settings += [(usual, True, ["--activation-checkpointing"])]
    settings += [(_FEWEST_TOKENS, True, ["--activation-checkpointing", f"--row-tokens {_FEWEST_TOKENS}"])]

    def way(name: str, flags: list[str], rank: int, quantized: bool) -> dict[str, Any]:
        def needed(count: int, tokens: int, recompute: bool) -> int:
            # DP-SGD holds one pair's gradient until its pass ends, as each layer's factors where those are smaller.
            pair = 2 * min(size.parameters, 3 * tokens * size.lora // 2) * options.privacy_method.protects_text
            return size.to_train(count, rank, 2, tokens, recompute, quantized=quantized) + (0 if rank else pair)

        fitting = [setting for setting in settings if needed(gpus, *setting[:2]) <= _USABLE * room]
        tokens, recompute, more = fitting[0] if fitting else settings[-1]
        enough = (n for n in range(1, _MOST_GPUS + 1) if needed(n, *settings[-1][:2]) <= _USABLE * room)
        return {
            "training": name,
            "fits": bool(fitting),
            "bytes_each": needed(gpus, tokens, recompute),
            "flags": " ".join(flags + more),
            "fewest_gpus": next(enough, None),
        }

    return [way(name, *own) for name, own in _WAYS.items()]
