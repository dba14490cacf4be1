"""The driver's memory while public prompts are read and cut into shards, beside that of holding them all."""

import resource
import tempfile
import time
from pathlib import Path

from benchmarks import common
from benchmarks.release_scale import kilobyte_pairs
from privray.data.prompts import store_prompts
from privray.runtime.cluster import connect
from privray.synthesis.output import ShardStore


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--prompts", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = ({"prompt": " ".join(row.values())} for row in kilobyte_pairs(options.prompts))
        file = str(common.write_jsonl(folder / "prompts.jsonl", rows))

        def in_shards() -> object:
            prompts = store_prompts(file, None, folder)
            ShardStore.create(folder, len(prompts), {})
            return ShardStore(folder).remaining(prompts, 0)

        def all_held() -> object:
            with tempfile.TemporaryDirectory() as own:
                return list(store_prompts(file, None, Path(own)).stretch())

        raw = {}
        # A peak never falls, so the smallest comes first.
        for way, step in (("idle", connect), ("synth", in_shards), ("all held", all_held)):
            started, _ = time.perf_counter(), step()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            raw[way] = {"seconds": round(time.perf_counter() - started), "driver's GiB": round(peak, 2)}
    common.report([{"way": way} | figures for way, figures in raw.items()], raw, options.json)


if __name__ == "__main__":
    main()
