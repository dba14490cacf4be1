"""NumPy arrays in files, on a file system or a store."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.runtime.locations import is_remote


def save_array(path: Path, array: NDArray[Any]) -> None:
    with path.open("wb") as file:
        np.save(file, array)


def load_array(path: Path) -> NDArray[Any]:
    return np.load(io.BytesIO(path.read_bytes())) if is_remote(path) else np.load(path, mmap_mode="r")
