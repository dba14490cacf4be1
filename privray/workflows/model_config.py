"""What a model's config says of its size, without downloading its weights."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from privray.models.sizing import ModelSize
from privray.models.source import ADAPTER_CONFIG, base_of, require_model
from privray.runtime.errors import InputError, first_line
from privray.runtime.placement import Slots, slots_for_runs

# For a model that is yet to be trained, the name and the revision of the one that it will start from.
BaseOf = Callable[[str], tuple[str, str | None] | None]


def read_config(name: str, revision: str | None, start_of: BaseOf = lambda _: None) -> Any:
    """An adapter has the config of its base."""
    from transformers import AutoConfig

    if base := start_of(name):
        return read_config(*base, start_of)
    folder = require_model(name, revision)
    if (folder / ADAPTER_CONFIG).exists():
        return read_config(*base_of(name, folder), start_of)
    with tempfile.TemporaryDirectory() as here:
        try:
            Path(here, "config.json").write_bytes((folder / "config.json").read_bytes())
            return AutoConfig.from_pretrained(here, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"transformers cannot read model {name!r}: {first_line(error)}") from None


def slots_for(options: Any, runs: int, parallel: int | None) -> Slots | None:
    """Decide how many training runs of a sweep or an audit go at once. None runs them in this process."""

    def needed() -> int:
        size = ModelSize.of(read_config(options.model, options.revision))
        return size.to_train(options.pass_shape(1, 1024, is_bf16=False), False)

    return slots_for_runs(runs, options.workers or 1, parallel, needed)
