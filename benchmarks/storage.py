"""How long training waits for an S3 server whose connections are each throttled, and how much a restore reads.

It needs SeaweedFS's `weed`. A sampler counts how often it finds the training thread in storage's code.
"""

import asyncio
import os
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import privray
from benchmarks import common
from privray.models.source import find_model
from privray.training import checkpoints, loop
from tests import store
from tests.helpers import sentences

_STORAGE = ("fsspec", "runtime/locations.py", "runtime/storage.py", "training/checkpoints.py")


class Throttle:
    """A proxy that gives each connection `rate` bytes a second each way, and counts what comes back."""

    def __init__(self, port: int, rate: float) -> None:
        self._port, self._rate, self.received = port, rate, 0
        events = asyncio.new_event_loop()
        self.port = events.run_until_complete(asyncio.start_server(self._join, "127.0.0.1")).sockets[0].getsockname()[1]
        threading.Thread(target=events.run_forever, daemon=True).start()

    async def _join(self, reader: Any, writer: Any) -> None:
        from_store, to_store = await asyncio.open_connection("127.0.0.1", self._port)
        ways = self._pass_on(reader, to_store, False), self._pass_on(from_store, writer, True)
        await asyncio.gather(*ways, return_exceptions=True)

    async def _pass_on(self, reader: Any, writer: Any, is_counted: bool) -> None:
        while part := await reader.read(1 << 20):
            self.received += len(part) if is_counted else 0
            await asyncio.sleep(len(part) / self._rate)
            writer.write(part)
            await writer.drain()
        writer.close()


def looks_at_training(work: Any) -> tuple[int, int]:
    """Count the looks at the training loop, and those that found it waiting for storage."""
    thread, counts, is_done = threading.get_ident(), [0, 0], threading.Event()

    def look() -> None:
        while not is_done.wait(0.02):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
            if loop.__file__ in files:
                counts[0] += 1
                # The export's writer is another thread, which this one waits for.
                counts[1] += any(part in file for file in files for part in (*_STORAGE, "training/export.py"))

    threading.Thread(target=look, daemon=True).start()
    work()
    is_done.set()
    return counts[0], counts[1]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--megabytes", type=float, default=20, help="a second, for each connection")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--checkpoint-every", type=int, default=30)
    options, read = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name, store.serving(Path(name), "127.0.0.1", os.environ.update) as s3:
        throttle = Throttle(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]), options.megabytes * 1e6)
        os.environ.update(
            PRIVRAY_HOME="s3://tests/home", PRIVRAY_LEDGER=f"{name}/ledger.sqlite", PRIVRAY_ENCODER="none"
        )
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{throttle.port}"
        export = loop.export

        def export_and_keep(model: Any, *rest: Any) -> None:
            export(model, *rest)
            read["model"] = model

        def restore(folder: Path) -> None:
            before, optimizer = throttle.received, torch.optim.AdamW(read["model"].trainable.values())
            checkpoints.restore(folder, "dpo", read["model"], optimizer)
            read["share"] = (throttle.received - before) / s3.du(
                str(folder / f"dpo-{checkpoints.latest(folder, 'dpo')}")
            )

        settings = {"max_steps": options.steps, "checkpoint_every": options.checkpoint_every, "batch_size": 8}
        rows, model, began = sentences(8 * options.steps), find_model(options.model).name, time.monotonic()
        with (
            patch.object(loop, "export", export_and_keep),
            patch("privray.workflows.align.workflow.remove_folder", restore),
        ):
            looks, waiting = looks_at_training(
                lambda: privray.align(rows, model=model, epsilon=2, out="s3://tests/run", **settings)
            )
    figures = {
        "Seconds": f"{time.monotonic() - began:.0f}",
        "Training waits for storage, %": f"{100 * waiting / looks:.1f}",
        "A restore reads, to what is stored": f"{read['share']:.2f}",
    }
    common.report([figures], figures, options.json)


if __name__ == "__main__":
    main()
