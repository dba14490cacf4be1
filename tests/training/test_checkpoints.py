"""Checkpoints: any number of workers reads them, damage is named, and a store is not waited for."""

import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from privray import PrivRayError
from privray.models.sharding import whole
from privray.runtime.locations import listing, locate
from privray.training import checkpoints
from tests.workers import on_workers

STORED = Path(__file__).parents[1] / "stored/6/checkpoints"
SHAPES = {"odd": (5, 3), "one_row": (1, 4), "flat": (7,)}


def values(name, offset):
    return torch.arange(torch.Size(SHAPES[name]).numel(), dtype=torch.float32).view(SHAPES[name]) + offset


class Weights(torch.nn.ParameterDict):
    def forward(self):
        raise NotImplementedError


def started(offset):
    """Weights that count up from `offset`, with moments that follow them."""
    module = Weights({name: values(name, offset) for name in SHAPES})
    if dist.get_world_size() > 1:
        fully_shard(module)
    model = SimpleNamespace(trainable=dict(module.items()), rank=dist.get_rank(), workers=dist.get_world_size())
    optimizer = torch.optim.AdamW(module.parameters())
    for weight in module.values():
        own = weight.detach()
        optimizer.state[weight] = {"step": torch.tensor(float(offset)), "exp_avg": 2 * own, "exp_avg_sq": 3 * own}
    return model, optimizer


def assert_restores(folder):
    found = started(0)
    assert checkpoints.restore(folder, "dpo", *found) == 4
    for name, weight in found[0].trainable.items():
        state, expected = found[1].state[weight], values(name, 10)
        assert torch.equal(whole(weight), expected) and torch.equal(whole(state["exp_avg_sq"]), 3 * expected)
        assert state["step"] == 10


def on_each_of_two(folder):
    assert_restores(folder / "one")
    assert_restores(STORED)
    checkpoints.save(folder / "two", "dpo", 4, *started(10), checkpoints.Uploads())
    assert_restores(folder / "two")


@pytest.mark.slow
def test_one_worker_and_two_read_what_the_other_and_what_three_wrote(tmp_path, process_group):
    checkpoints.save(tmp_path / "one", "dpo", 4, *started(10), checkpoints.Uploads())
    on_workers(2, on_each_of_two, tmp_path)
    assert_restores(tmp_path / "two")
    assert_restores(STORED)


def test_any_changed_or_missing_byte_of_the_weights_is_named_as_damage(tmp_path, process_group):
    checkpoints.save(tmp_path, "dpo", 4, *started(10), checkpoints.Uploads())
    rng, files = random.Random(0), sorted((tmp_path / "dpo-4").iterdir())
    for file, sound in [(file, file.read_bytes()) for file in files]:
        for at in rng.sample(range(len(sound)), 20):
            flipped = sound[:at] + bytes([sound[at] ^ 128]) + sound[at + 1 :]
            for content in (flipped, sound[:at]):
                file.write_bytes(content)
                with pytest.raises(PrivRayError, match="dpo-4 is damaged"):
                    checkpoints.restore(tmp_path, "dpo", *started(0))
        file.write_bytes(sound)


@pytest.mark.slow
def test_a_store_gets_it_while_training_goes_on_and_keeps_the_last_until_then(bucket, process_group):
    folder, uploads, metrics_are_there = locate(f"{bucket}/checkpoints"), checkpoints.Uploads(), threading.Event()
    checkpoints.save(folder, "dpo", 2, *started(5), uploads)
    checkpoints.save(folder, "dpo", 4, *started(10), uploads, metrics_are_there.wait)
    try:
        assert uploads.is_busy and checkpoints.latest(folder, "dpo") == 2
    finally:
        metrics_are_there.set()
    uploads.wait()
    assert sorted(listing(folder)) == ["dpo-4/0-of-1.bin", "dpo-4/0-of-1.json"]
    assert_restores(folder)
