"""NumPy arrays in files, on a file system or a store."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from privray.runtime.locations import is_remote


def save_array(path: Path, array: NDArray[Any]) -> None:
    with path.open("wb") as file:
        np.save(file, array)


def load_array(path: Path) -> NDArray[Any]:
    return np.load(io.BytesIO(path.read_bytes())) if is_remote(path) else np.load(path, mmap_mode="r")


class InParts(NamedTuple):
    """An array of one dimension that is made a part at a time, so that it can be saved and never held whole."""

    dtype: np.dtype[Any]
    length: int
    parts: Iterator[NDArray[Any]]

    def whole(self) -> NDArray[Any]:
        array, filled = np.empty(self.length, self.dtype), 0
        for part in self.parts:
            array[filled : filled + len(part)] = part
            filled += len(part)
        return array


def save_arrays(file: IO[bytes], arrays: dict[str, Any]) -> None:
    """Write what `np.savez` would, of arrays that may be in parts."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if not isinstance(array, InParts):
                    np.save(member, array)
                    continue
                header = np.lib.format.header_data_from_array_1_0(np.empty(0, array.dtype))
                np.lib.format.write_array_header_1_0(member, header | {"shape": (array.length,)})
                member.writelines(part.tobytes() for part in array.parts)
