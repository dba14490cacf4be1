"""`privray plan`: what a budget buys and what a model needs, before anything is spent."""

import math
from typing import Any

from privray.methods import Settings
from privray.models.lora import DEFAULT_RANK
from privray.models.sizing import USABLE, ModelSize, PassShape
from privray.runtime.placement import Workers
from privray.workflows.model_config import read_config
from privray.workflows.plan import schedule
from privray.workflows.plan.options import PlanOptions

# By its name: its flags, its LoRA rank, and whether it is quantized.
_WAYS = {
    "every weight": ([], 0, False),
    "LoRA": (["--lora"], DEFAULT_RANK, False),
    "QLoRA": (["--quantize nf4"], DEFAULT_RANK, True),
}
_MOST_GPUS = 512
# A prompt and its two responses are taken to fill this share of --max-length.
_USUAL_FILL = 0.8
_TOTALS = ("hours", "gpu_hours", "disk_bytes")


def run(options: PlanOptions) -> dict[str, Any]:
    if options.model is None:
        return _privacy(options)
    privacy = _privacy(options) if options.plans_privacy else {}
    if options.data:
        options = options.model_copy(update={"annotators": privacy["annotators"], "method": privacy["method"]})
    return privacy | _on_gpus(options, privacy.get("rows", options.rows))


def _privacy(options: PlanOptions) -> dict[str, Any]:
    if not options.data:
        return schedule.run(options)
    # Its imports take a second, which a plan from --rows need not wait for.
    from privray.workflows.plan import forecast

    return forecast.run(options)


def _on_gpus(options: PlanOptions, rows: int | None) -> dict[str, Any]:
    """Say which ways of training fit a GPU, and what they would take. No weights are downloaded."""
    assert options.model
    size = ModelSize.of(read_config(options.model, options.revision))
    ways = [_way(options, size, rows, name) for name in _WAYS]
    if not rows:
        return {"memory": ways}
    first = next((way for way in ways if way["fits"]), dict.fromkeys(_TOTALS))
    note = (
        f"Hours are modelled, not measured: for H100s, and {_USUAL_FILL * (options.max_length or 1024):,.0f} tokens "
        "a pair. They leave out starting, loading and saving."
    )
    return {"memory": ways, **{name: first[name] for name in _TOTALS}, "modelled": note}


def _way(options: PlanOptions, size: ModelSize, rows: int | None, name: str) -> dict[str, Any]:
    (flags, rank, quantized), length = _WAYS[name], options.max_length or 1024
    gpus, memory = options.workers or 1, int(options.gpu_memory * 2**30)
    usual = PassShape(gpus, rank, 2, max(Workers(gpus, 1, memory).row_tokens, 2 * length), quantized)
    usual = usual.for_dp_sgd(length) if options.privacy_method.protects_text else usual
    # A pass holds at least one pair.
    thriftiest = usual._replace(row_tokens=2 * length)

    def fits(shape: PassShape) -> bool:
        return size.to_train(shape, recompute=True) <= USABLE * memory

    shape = usual if fits(usual) else thriftiest
    recompute = size.fit(shape, memory)[0]
    hours = _seconds(options, size, shape, recompute, rows) / 3600 if rows and fits(shape) else None
    return {
        "training": name,
        "fits": fits(shape),
        "bytes_each": size.to_train(shape, recompute),
        "flags": " ".join(flags + ([] if shape == usual else [f"--row-tokens {shape.row_tokens}"])),
        "fewest_gpus": next((n for n in range(1, _MOST_GPUS + 1) if fits(thriftiest._replace(workers=n))), None),
        "hours": hours,
        "gpu_hours": hours and hours * gpus,
        "disk_bytes": size.disk_bytes(rank),
    }


def _seconds(options: PlanOptions, size: ModelSize, shape: PassShape, recompute: bool, rows: int) -> float:
    method, tokens = options.privacy_method, _USUAL_FILL * (options.max_length or 1024)
    # DP-SGD samples people, and flips keep only so many votes of each.
    count = rows
    if options.annotators and (method.protects_text or not method.bounds_people):
        count = min(rows, options.annotators * (1 if method.protects_text else options.max_per_annotator or 1))
    settings = method.rules.with_schedule(options.scheduled(Settings(epsilon=math.inf)), count)
    steps, batch = method.rules.steps_per_stage(settings, count), settings.batch_size or 1
    training = (2 if options.sft else 1) * steps * size.seconds_a_step(shape, recompute, batch, tokens)
    return training + size.seconds_to_score(min(rows, steps * batch) * tokens) / shape.workers
