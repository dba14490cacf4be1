"""How many training runs of a sweep or an audit go at once."""

from typing import Any

from privray.runtime.placement import Slots, slots_for_runs
from privray.training.memory import ModelSize
from privray.workflows.model_config import read_config


def slots_for(options: Any, runs: int, parallel: int | None) -> Slots | None:
    """Decide how many training runs of a sweep or an audit go at once. None runs them in this process."""

    def needed() -> int:
        size, rank = (
            ModelSize.of(read_config(options.model, options.revision)),
            options.adapter.rank if options.adapter else 0,
        )
        return size.to_train(1, rank, 4, options.row_tokens or 1024, False, quantized=bool(options.quantize))

    return slots_for_runs(runs, options.workers or 1, parallel, needed)
