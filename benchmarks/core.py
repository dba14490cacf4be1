"""Check the fast path's results on this device, and time it beside padded DPO steps. The exit code says if all held.

It needs only torch, transformers and peft, and downloads pythia-14m. Each side does a reference pass, a forward and
backward pass and an AdamW step on a random model, with lengths like HH's and no text in common between pairs.
"""

import argparse
import copy
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

# cuBLAS reads this as it starts, and cannot repeat its results without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import numpy as np
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor

from benchmarks import device_checks
from benchmarks.flops import forward_flops, layer_weights, matmul_rate
from benchmarks.sizes import DTYPE, SIZES, random_model
from privray.models.packing import TokenPair
from privray.models.policy import Policy
from privray.objectives import OBJECTIVES
from tests import leave_one_out

# All of its weights, with their gradients and moments, would not fit one GPU.
WITH_LORA = ("8b",)
Score = Callable[[list[TokenPair]], Tensor]


def random_pairs(count: int, vocabulary: int) -> list[TokenPair]:
    rng = np.random.default_rng(0)

    def tokens(median: int) -> Any:
        return rng.integers(0, vocabulary, min(512, 1 + int(rng.lognormal(np.log(median), 0.7))), dtype=np.int32)

    return [TokenPair(tokens(150), (tokens(60), tokens(60))) for _ in range(count)]


def padded(model: Any, pairs: list[TokenPair]) -> Tensor:
    """Two rows for each pair, padded to the longest, with logits for every position."""
    rows = [(len(p.prompt), torch.tensor([*p.prompt, *response])) for p in pairs for response in p.responses]
    ids = torch.nn.utils.rnn.pad_sequence([row for _, row in rows], batch_first=True).long().to(model.device)
    starts, ends = torch.tensor([(start, len(row)) for start, row in rows], device=model.device).T[:, :, None]
    # Padding on the right needs no attention mask, which leaves the fastest kernel open to this side.
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1].float()
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
    positions = torch.arange(1, ids.shape[1], device=model.device)
    return -(losses.view(len(rows), -1) * ((starts <= positions) & (positions < ends))).sum(1).view(-1, 2)


def step(score: Score, rows: list[list[TokenPair]], optimizer: torch.optim.Optimizer) -> None:
    dpo = OBJECTIVES["dpo"]
    with torch.no_grad():
        references = [score(row) for row in rows]
    for row, reference in zip(rows, references, strict=True):
        h = dpo.margins(score(row), reference, torch.ones_like(reference), reference[:, 0] > reference[:, 1], 0.1)
        dpo.loss(h, 0.1).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def time_steps(size: str, options: Any, device: torch.device) -> tuple[bool, dict[str, Any]]:
    """Whether the fast path's log-probabilities are the padded step's, and each side's figures."""
    on_gpu = device.type == "cuda"
    model = random_model(size, options.fraction)
    if size in WITH_LORA:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    pairs = random_pairs(options.pairs, model.config.vocab_size)
    # Its modules are its own, and its weights are the model's.
    fast = Policy(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}), packed=True)
    if options.fraction > 1:
        # We skip some of the last layer. Among so few, that would flatter us.
        del fast.last_block().mlp.forward
    sides: dict[str, tuple[Score, list[list[TokenPair]]]] = {
        name: (own, [[pairs[n] for n in row] for row in own.share(pairs, 1, options.row_tokens)[0]])
        for name, own in (("fast path", fast), ("padded path", Policy(model, packed=False)))
    }
    for count in options.padded:
        rows = [pairs[start : start + count] for start in range(0, len(pairs), count)]
        sides[f"plain padded, {count} a pass"] = (partial(padded, model), rows)
    with torch.no_grad():
        agrees = torch.allclose(fast(pairs[:2]), padded(model, pairs[:2]), rtol=1e-2 if on_gpu else 1e-4)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.0, fused=True)
    clock = time.perf_counter if on_gpu or torch.get_num_threads() > 1 else time.process_time
    results: dict[str, Any] = {name: {"seconds": [], "peak_gpu_bytes": None} for name in sides}
    # By turns, after a round to warm up.
    for number in range(options.rounds + 1):
        for name, (score, rows) in list(sides.items()):
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            started = clock()
            try:
                step(score, rows if number or on_gpu else rows[:1], optimizer)
            except torch.OutOfMemoryError:
                print(f"{size}, {name}: out of memory; try fewer --row-tokens")
                del sides[name], results[name]
                optimizer.zero_grad()
                continue
            if on_gpu:
                torch.cuda.synchronize()
                results[name]["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
            results[name]["seconds"] += [clock() - started] * bool(number)
    # A reference pass, a forward pass, and a backward pass that under LoRA makes no gradient for the weights.
    flops = (3 if size in WITH_LORA else 4) * forward_flops(model.config, layer_weights(model), pairs)
    rate = matmul_rate(device.type, DTYPE, clock)
    for result in results.values():
        result["share_of_matmul_rate"] = flops / statistics.median(result["seconds"]) / rate
    return agrees and "fast path" in results, results


def show(size: str, pairs: int, results: dict[str, Any]) -> None:
    print(f"\n| {size} | pairs a second | time, to the first's | % of matmul rate | peak GiB |\n|---|---|---|---|---|")
    for name, result in results.items():
        first, seconds, peak = next(iter(results.values()))["seconds"], result["seconds"], result["peak_gpu_bytes"]
        ratios = [own / other for own, other in zip(seconds, first, strict=True)]
        print(
            f"| {name} | {pairs / statistics.median(seconds):.2f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) "
            f"| {100 * result['share_of_matmul_rate']:.0f} | {f'{peak / 2**30:.1f}' if peak else ''} |"
        )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="*", choices=SIZES, default=["1b", "8b"] if on_gpu else ["15m"])
    parser.add_argument("--fraction", type=int, default=1, help="divide the layers and the vocabulary by this")
    parser.add_argument("--pairs", type=int, default=64 if on_gpu else 8)
    parser.add_argument("--row-tokens", type=int, default=4096 if on_gpu else 1024)
    parser.add_argument("--padded", type=int, nargs="*", default=[1, 4], help="pairs a pass, for the plain steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checks", choices=["all", "quick", "none"], default="all" if on_gpu else "quick")
    options, device = parser.parse_args(), torch.device("cuda:0" if on_gpu else "cpu")
    transformers.logging.disable_progress_bar()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    held, timings = {}, {}
    if options.checks != "none":
        cases = leave_one_out.CASES[: None if options.checks == "all" else 1]
        for name, is_right, found in chain(
            device_checks.against_naive(device), device_checks.leaving_one_out(device, cases)
        ):
            held[name] = is_right
            print(f"{'ok' if is_right else 'FAILED'}: {name}: {found}", flush=True)
    for size in options.size:
        held[size], timings[size] = time_steps(size, options, device)
        show(size, options.pairs, timings[size])
        print(
            f"\n{'ok' if held[size] else 'FAILED'}: {size}: the fast path against the padded step's log-probabilities"
        )
    dist.destroy_process_group()
    print(json.dumps({"device": torch.cuda.get_device_name() if on_gpu else "cpu", "held": held, "timings": timings}))
    sys.exit(not all(held.values()))


if __name__ == "__main__":
    main()
