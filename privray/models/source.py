"""Find a model's files, in a folder or on the hub, and pin down exactly which model that is."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from privray.runtime.cluster import silence_telemetry
from privray.runtime.errors import InputError, first_line
from privray.runtime.storage import file_digest

ADAPTER_CONFIG = "adapter_config.json"
# A sentence encoder keeps its last layers in folders such as `1_Pooling`.
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "README.md", "[0-9]_*/*"]
_WEIGHTS = (["model*.safetensors", "adapter_model.safetensors"], ["pytorch_model*.bin"])


@dataclass(frozen=True)
class ModelSource:
    """`revision` is a hub commit, or a digest of a folder's weights. A LoRA adapter has a `base`."""

    name: str
    revision: str
    folder: Path
    base: "ModelSource | None" = None

    @property
    def weights(self) -> "ModelSource":
        return self.base or self

    @property
    def identity(self) -> str:
        return self.revision + (f"+{self.base.revision}" if self.base else "")

    @property
    def on_hub(self) -> bool:
        return not Path(self.name).is_absolute()

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder if (self.folder / "tokenizer_config.json").exists() else self.weights.folder

    def trained_into(self, folder: Path, *, lora: bool) -> "ModelSource":
        """The model that training this one saves in `folder`. Its revision is good for this run only."""
        return ModelSource(str(folder), folder.name, folder, self.weights if lora else None)


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Download the model if need be. A run's folder stands for the model in it."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = (folder / "model" if (folder / "model").is_dir() else folder).resolve()
        source = ModelSource(str(folder), _digest(folder), folder)
        if revision not in (None, source.revision):
            raise InputError(f"the weights in {folder} are no longer revision {revision}")
    else:
        folder = _download(name, revision)
        source = ModelSource(name, folder.name, folder)
    if (folder / ADAPTER_CONFIG).exists():
        adapter = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
        return replace(source, base=find_model(adapter["base_model_name_or_path"], adapter.get("revision")))
    return source


def _weight_files(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _digest(folder: Path) -> str:
    weights = next((files for patterns in _WEIGHTS if (files := _weight_files(folder, patterns))), [])
    configs = [path for name in ("config.json", ADAPTER_CONFIG) if (path := folder / name).exists()]
    if not weights or not configs:
        raise InputError(f"{folder} is not a model: it needs a config.json and weights")
    return "sha256:" + hashlib.sha256("".join(map(file_digest, configs + weights)).encode()).hexdigest()


def require_model(name: str, revision: str | None) -> None:
    """Refuse an unknown model at once, without waiting for its weights."""
    if not Path(name).expanduser().is_dir():
        _snapshot(name, revision, ["config.json", ADAPTER_CONFIG])


def _download(name: str, revision: str | None) -> Path:
    for patterns in _WEIGHTS:
        folder = _snapshot(name, revision, _SMALL_FILES + patterns)
        if _weight_files(folder, patterns):
            return folder
    raise InputError(f"model {name!r} has no weights in a format that transformers reads")


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    silence_telemetry()
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class OnlyIfSlow(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="[!0-9]*/*", tqdm_class=OnlyIfSlow
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"model {name!r} is not a folder, and the hub did not supply it (a gated one needs "
            f"HF_TOKEN): {first_line(error)}"
        ) from None
    return Path(folder)
