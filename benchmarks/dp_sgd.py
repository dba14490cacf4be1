"""DP-SGD's step beside our plain step, Opake's and Opacus's, on the same HH pairs and the same DPO loss.

Each trainer has a process of its own, with the same allocator settings, and they take each step in turn. A step is the
gradient, the noise and AdamW; the reference's scores are given.
Opake is not among our dependencies: `pip install "opake[alignment]"`.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import common
from benchmarks.sizes import DEVICE, DTYPE
from benchmarks.small_model import MODEL_HELP, find_or_save
from benchmarks.turns import Clock, by_turns, now
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.models.loading import load_model
from privray.models.lora import add_lora
from privray.models.packing import TokenPair
from privray.models.policy import Policy
from privray.models.sharding import ShardedModel
from privray.models.source import find_model
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.objectives.losses import dpo_loss
from privray.privacy.noise import Noise
from privray.runtime.placement import this_process
from privray.runtime.process import restart_with_cpu_allocator
from privray.training.plan import PrivateVotes, StepBudget
from privray.training.steps import steps_for

Step = Callable[[list[TokenPair]], None]
CLIP_NORM = 0.1
# In each trainer's process: the seconds that the latest step spent on noise.
here = SimpleNamespace(noise_seconds=0.0)


def losses(log_probs: Tensor) -> Tensor:
    """As at the first step, where the policy is its own reference."""
    ratios = log_probs - log_probs.detach()
    return dpo_loss(0.1 * (ratios[:, 0] - ratios[:, 1]), 0.1)


def timed_as_noise(function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        started, result = now(), function(*arguments)
        here.noise_seconds += now() - started
        return result

    return timed


def ours(model: Any, options: Any, private: bool = True, recompute: bool = False) -> Step:
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    policy, size = Policy(model, packed=True), options.batch_size
    if options.model == "slice":
        # We skip most of the last layer's MLP. In a slice, that would count fifteen times what it is worth.
        del policy.last_block().mlp.forward
    sharded = ShardedModel(policy, DEVICE, DTYPE, this_process().row_tokens, recompute)
    mechanism = DpSgdPlan(1, 1e-5, 1.0, 0.1, 1, CLIP_NORM, 10 * size, False)
    data = PrivateVotes(Path(), mechanism, StepBudget("", "", Path()), Path()) if private else None
    plan: Any = SimpleNamespace(batch_size=size, seed=0, data=data, private_votes=lambda _: data)
    method = steps_for(plan, SimpleNamespace(name="dpo"), sharded, size)
    optimizer = torch.optim.AdamW(sharded.trainable.values(), lr=0.0, fused=True)
    Noise.add_gaussian = timed_as_noise(Noise.add_gaussian)

    def step(batch: list[TokenPair]) -> None:
        method.set_gradient(1, batch, lambda _, log_probs: losses(log_probs))
        optimizer.step()
        optimizer.zero_grad()

    return step


def opake(model: Any, options: Any, trimmed: bool = False, at_once: int = 1) -> Step:
    from benchmarks.opake_peer import OpakeTrainer

    peer = OpakeTrainer(model.to(DEVICE, DTYPE), CLIP_NORM, 1.0, options.batch_size, trimmed, at_once)
    return lambda batch: peer.update(timed_as_noise(peer.noised)(peer.clipped_mean(batch)))


def opacus(model: Any, options: Any, mode: str) -> Step:
    """One pair a pass, which was its quickest."""
    from benchmarks.opacus_peer import OpacusTrainer, log_probs

    peer = OpacusTrainer(model, mode, CLIP_NORM, 1.0, options.batch_size)
    peer.optimizer.add_noise = timed_as_noise(peer.optimizer.add_noise)

    def step(batch: list[TokenPair]) -> None:
        for pair in batch:
            peer.add(losses(log_probs(peer.model, [pair])), is_last=pair is batch[-1])
        peer.optimizer.zero_grad(set_to_none=True)

    return step


TRAINERS: dict[str, Callable[..., Step]] = {
    "dp-sgd": ours,
    "dp-sgd-checkpointing": partial(ours, recompute=True),
    "plain": partial(ours, private=False),
    "opake": opake,
    "opake-trimmed": partial(opake, trimmed=True),
    "opacus-hooks": partial(opacus, mode="hooks"),
    "opacus-fast": partial(opacus, mode="fast"),
}


def train(name: str, model_name: str, batches: list[list[TokenPair]], options: Any, clock: Clock) -> Any:
    """Each step's figures, after one to warm up."""
    source, (kind, _, at_once) = find_model(model_name), name.partition(":")
    model = load_model(source, DTYPE)
    model = add_lora(model, source, 16) if options.lora else model
    step, steps = TRAINERS[kind](model, options, **{"at_once": int(at_once)} if at_once else {}), []
    for batch in [max(batches, key=lambda own: max(pair.size for pair in own)), *batches]:
        here.noise_seconds = clock.figures["steps"] = 0.0
        with clock.turn("steps"):
            step(batch)
        steps.append({"seconds": clock.figures["steps"], "noise_seconds": here.noise_seconds} | clock.figures)
        print(name, steps[-1], file=sys.stderr, flush=True)
    return steps[1:]


def prepare(options: Any, folder: Path, _: Clock) -> tuple[str, list[list[TokenPair]]]:
    outcomes = common.real_pairs("hh_*")
    model = find_or_save(options.model, folder, outcomes)
    encoder = PairEncoder(load_tokenizer(find_model(model)), 1024)
    pairs = [encoder.encode(text) for text, _ in random.Random(0).sample(outcomes, options.pairs)]
    return model, [pairs[at : at + options.batch_size] for at in range(0, len(pairs), options.batch_size)]


def main() -> None:
    restart_with_cpu_allocator()
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL, help=MODEL_HELP)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument(
        "--trainers",
        nargs="+",
        default=list(TRAINERS)[:5],
        help=f"of {', '.join(TRAINERS)}; opake:8 has 8 pairs a pass",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, batches = by_turns({"data": partial(prepare, options, Path(folder))})["data"]
        raw = by_turns({name: partial(train, name, model, batches, options) for name in ["dp-sgd", *options.trainers]})
    table = [
        {
            "trainer": name,
            "seconds": f"{sum(step['seconds'] for step in steps):.1f}",
            "a step's time, to dp-sgd's": common.spread(
                [step["seconds"] / own["seconds"] for step, own in zip(steps, raw["dp-sgd"], strict=True)]
            ),
            "a step's noise, ms": common.spread([1000 * step["noise_seconds"] for step in steps], 1),
            "peak GiB, less imports": f"{steps[-1]['peak_memory_bytes'] / 2**30:.2f}",
        }
        for name, steps in raw.items()
    ]
    common.report(table, raw, options.json)


if __name__ == "__main__":
    main()
