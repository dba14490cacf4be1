"""Let the Python API take a data set, a table or a list of rows in place of files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import make_folder

SPOOLED = "data-set.jsonl"
# A Ray Dataset below this is read as one file, so that an error's line is the number of its row.
_ONE_FILE_BYTES = 64 << 20


@contextmanager
def spooled(values: dict[str, Any], names: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Rows under any of `names` wait in the owner's scratch folder, and are read as any file is."""
    places = {}
    with ExitStack() as held:
        for name in names:
            value, module = values.get(name), type(values.get(name)).__module__
            if type(value).__name__.endswith("DatasetDict"):
                raise InputError('give one split of the data set, such as dataset["train"]')
            if module.startswith("ray.data"):
                places[name] = _write_on_ray_data(value, held.enter_context(scratch()))
            elif module.startswith("datasets."):
                places[name] = _write(values[name].with_format(None), held.enter_context(scratch()) / SPOOLED)
            elif module.startswith(("pandas", "polars", "pyarrow")):
                places[name] = _write(_table_rows(value), held.enter_context(scratch()) / SPOOLED)
            elif isinstance(value, list | tuple) and value and isinstance(value[0], dict):
                places[name] = _write(value, held.enter_context(scratch()) / SPOOLED)
        yield values | {name: str(place) for name, place in places.items()}


def _table_rows(table: Any) -> Iterable[dict[str, Any]]:
    if hasattr(table, "iterrows"):
        # A named index is a column that pandas has set aside, such as the id or the person.
        table = table.reset_index(drop=not any(table.index.names) or table.index.name in table.columns)
        return table.astype(object).where(table.notna(), None).to_dict("records")
    if hasattr(table, "lazy"):
        return table.lazy().collect().iter_rows(named=True)
    if hasattr(table, "to_batches"):
        return (row for batch in table.to_batches(1024) for row in batch.to_pylist())
    raise InputError(f"give a whole table, not a {type(table).__name__}")


def _write(rows: Iterable[Any], path: Path) -> Path:
    with path.open("wb") as file:
        for row in rows:
            file.write(json.dumps(row, default=_plain).encode() + b"\n")
    return path


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value) if hasattr(value, "keys") else str(value)


def _write_on_ray_data(dataset: Any, folder: Path) -> Path:
    """Have the data set's own tasks each write a file, so that no row passes through this process."""
    from ray.data import Dataset, Datasink
    from ray.data.block import BlockAccessor

    from privray.runtime.capacity import on_each_node
    from privray.runtime.shards import make_quiet

    make_folder(parts := folder / "parts" / SPOOLED)
    (mark := folder / "mark").touch()
    is_shared = all(on_each_node(mark.exists).values())

    class Parts(Datasink):
        # Otherwise Ray Data writes on this node, which may have no CPUs to give.
        supports_distributed_writes = is_shared

        def write(self, blocks: Iterable[Any], ctx: Any) -> None:
            rows = (row for block in blocks for row in BlockAccessor.for_block(block).iter_rows(public_row_format=True))
            _write(rows, parts / f"{ctx.task_idx:08d}.jsonl")

    make_quiet(dataset := Dataset.copy(dataset, _deep_copy=True), in_order=True)
    dataset.write_datasink(Parts(), ray_remote_args={} if is_shared else {"num_cpus": 0})
    files = sorted(parts.iterdir())
    if sum(file.stat().st_size for file in files) > _ONE_FILE_BYTES:
        for empty in (file for file in files if not file.stat().st_size):
            empty.unlink()
        return parts
    with (folder / SPOOLED).open("wb") as whole:
        for file in files:
            whole.write(file.read_bytes())
    return folder / SPOOLED
