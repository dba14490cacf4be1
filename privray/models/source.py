"""Find a model's files, in a folder or on the hub, and pin down exactly which model that is."""

import hashlib
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from privray.runtime.cluster import silence_telemetry
from privray.runtime.errors import InputError, first_line
from privray.runtime.locations import is_s3, locate, on_this_node
from privray.runtime.storage import file_digest, is_occupied

ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ["config.json", ADAPTER_CONFIG]
_NO_MODEL = "is not a model: it needs a config.json and weights"
# A sentence encoder keeps its last layers in folders such as `1_Pooling`.
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "README.md", "[0-9]_*/*"]
_WEIGHTS = (["model*.safetensors", "adapter_model.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]


@dataclass(frozen=True)
class ModelSource:
    """`revision` is a hub commit, or a digest of a folder's weights. A LoRA adapter has a `base`.

    `place` is where the process that found it has the files: a folder, its download cache, or a store.
    """

    name: str
    revision: str
    place: Path
    base: "ModelSource | None" = None
    chat_template: str | None = None
    # A copy of its weights on this node, in the layout that they have in memory.
    stacked: Path | None = None

    @property
    def folder(self) -> Path:
        """The files on this node, which downloads them if need be."""
        if self.on_hub and not _has_all_weights(self.place):
            return _download(self.name, self.revision)
        return on_this_node(self.place)

    @property
    def small_files(self) -> Path:
        """A folder on this node with the config and the tokenizer. It downloads no weights."""
        if self.on_hub and not _has_all_weights(self.place):
            return _snapshot(self.name, self.revision, _SMALL_FILES)
        return on_this_node(self.place, without=(".safetensors", ".bin"))

    @property
    def weights(self) -> "ModelSource":
        return self.base or self

    @property
    def weight_bytes(self) -> int:
        folder = self.weights.folder
        return max(sum(file.stat().st_size for file in folder.glob(kind)) for kind in ("*.safetensors", "*.bin"))

    @property
    def identity(self) -> str:
        return self.revision + (f"+{self.base.revision}" if self.base else "")

    @property
    def on_hub(self) -> bool:
        return is_hub_name(self.name)

    @property
    def is_classifier(self) -> bool:
        """Say whether it scores text, as a reward model does, and writes none."""
        return is_of_a_classifier(_settings(self.folder / (ADAPTER_CONFIG if self.base else "config.json")))

    @property
    def is_causal(self) -> bool:
        architectures = str(_settings(self.weights.folder / "config.json").get("architectures"))
        return any(ending in architectures for ending in ("ForCausalLM", "LMHeadModel"))

    @property
    def tokenizer_folder(self) -> Path:
        return own if ((own := self.small_files) / "tokenizer_config.json").exists() else self.weights.small_files

    @property
    def licence(self) -> dict[str, str]:
        """What its weights' model card says of their licence, in the hub's own keys."""
        from huggingface_hub.repocard import metadata_load
        from yaml import YAMLError

        with suppress(OSError, ValueError, YAMLError):
            stated = metadata_load(self.weights.folder / "README.md") or {}
            return {key: stated[key] for key in ("license", "license_name", "license_link") if key in stated}
        return {}

    def trained_into(self, folder: Path, *, lora: bool) -> "ModelSource":
        """The model that training this one saves in `folder`. Its revision is good for this run only."""
        return ModelSource(str(folder), folder.name, folder, self.weights if lora else None)


def is_of_a_classifier(config: dict[str, Any]) -> bool:
    """Say whether a model's config, or an adapter's, describes a classifier."""
    return config.get("task_type") == "SEQ_CLS" or "SequenceClassification" in str(config.get("architectures"))


def is_hub_name(name: str) -> bool:
    """Tell a hub name from a folder's, which `find_model` has made absolute."""
    return not (Path(name).is_absolute() or is_s3(name))


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Download the model if need be. A run's folder stands for the model in it."""
    if place := _stored(name):
        folder = on_this_node(place)
        source = ModelSource(str(place), _digest(folder, place), place)
        if revision not in (None, source.revision):
            raise InputError(f"the weights in {place} are no longer revision {revision}")
    else:
        name, revision = _pinned(name, revision)
        folder = _download(name, revision)
        source = ModelSource(name, folder.name, folder)
    if (folder / ADAPTER_CONFIG).exists():
        source = replace(source, base=find_model(*base_of(source.name, folder)))
    return replace(source, chat_template=_processors_template(source.tokenizer_folder))


def base_of(adapter: str, folder: Path) -> tuple[str, str | None]:
    """The name and the revision that an adapter records for its base, which is a plain model that can be found."""
    cure = f"name the model that it was trained on as base_model_name_or_path in {ADAPTER_CONFIG}"
    config = _settings(folder / ADAPTER_CONFIG)
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"adapter {adapter} records no base; {cure}")
    try:
        is_adapter = (require_model(name, config.get("revision")) / ADAPTER_CONFIG).exists()
    except InputError as error:
        raise InputError(f"the base of adapter {adapter} cannot be found; {cure} ({error})") from None
    if is_adapter:
        raise InputError(f"the base of adapter {adapter} is an adapter too; merge that one, and {cure}")
    return name, config.get("revision")


def _settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError):
        raise InputError(f"{file} is not a JSON object") from None


def _processors_template(folder: Path) -> str | None:
    """Find a chat template that a vision-language checkpoint keeps where only its processor looks."""
    legacy, own = folder / "chat_template.json", folder / "tokenizer_config.json"
    if not legacy.exists() or (folder / "chat_template.jinja").exists():
        return None
    return None if own.exists() and _settings(own).get("chat_template") else _settings(legacy).get("chat_template")


def copy_processor(source: Path, target: Path) -> None:
    """Copy the processor's files. Loading it would need image libraries that training on text does not."""
    for name in _PROCESSOR_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _pinned(name: str, revision: str | None) -> tuple[str, str | None]:
    """NAME@REVISION pins any hub model, also one that has no --revision of its own."""
    plain, _, pin = name.partition("@")
    return plain, revision or pin or None


def _stored(name: str) -> Path | None:
    if not (is_s3(name) or Path(name).expanduser().is_dir()):
        return None
    place = locate(name)
    place = locate(str(place / "model")) if (place / "model").is_dir() else place
    if is_s3(name) and not (is_occupied(place) and any((place / file).exists() for file in _CONFIGS)):
        raise InputError(f"{place} {_NO_MODEL}")
    return place


def _weight_files(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _has_all_weights(folder: Path) -> bool:
    """A download that was cut short leaves some of a model's shards, whose names say how many there are."""
    files = next((files for patterns in _WEIGHTS if (files := _weight_files(folder, patterns))), [])
    counts = [int(found[1]) for file in files if (found := re.search(r"-\d+-of-(\d+)\.", file.name))]
    has_index = any(folder.glob("*.index.json"))
    has_config = any((folder / name).exists() for name in _CONFIGS)
    return bool(files) and has_config and (not counts or (has_index and len(counts) >= max(counts)))


def _digest(folder: Path, place: Path) -> str:
    weights = next((files for patterns in _WEIGHTS if (files := _weight_files(folder, patterns))), [])
    configs = [path for name in _CONFIGS if (path := folder / name).exists()]
    if not weights or not configs:
        raise InputError(f"{place} {_NO_MODEL}")
    return "sha256:" + hashlib.sha256("".join(map(file_digest, configs + weights)).encode()).hexdigest()


def require_model(name: str, revision: str | None) -> Path:
    """Refuse an unknown model at once, without waiting for its weights. Gives the folder of its config."""
    return _stored(name) or _snapshot(*_pinned(name, revision), _CONFIGS)


def _download(name: str, revision: str | None) -> Path:
    for patterns in _WEIGHTS:
        folder = _snapshot(name, revision, _SMALL_FILES + patterns)
        if _has_all_weights(folder):
            return folder
        if _weight_files(folder, patterns):
            raise InputError(f"model {name!r} is only partly downloaded, and the hub did not supply the rest")
    raise InputError(f"model {name!r} has no weights in a format that transformers reads")


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    silence_telemetry()
    from huggingface_hub import is_offline_mode, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class OnlyIfSlow(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns="[!0-9]*/*",
            tqdm_class=OnlyIfSlow,
            # Given a commit, it would ask the hub for the list of files even when it is offline.
            local_files_only=is_offline_mode(),
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"model {name!r} is not a folder, and the hub did not supply it (a gated one needs "
            f"HF_TOKEN): {first_line(error)}"
        ) from None
    return Path(folder)
