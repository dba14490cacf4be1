"""A model that is already in memory. Workers, a resumed run and the receipt all need it to have a place and a name."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoTokenizer, PreTrainedModel

from privray.artifacts.lineage import inherited_receipts, write_origin
from privray.models.loading import load_config
from privray.models.source import ADAPTER_CONFIG, ModelSource, copy_processor, find_model
from privray.runtime.console import say
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder
from privray.runtime.locations import is_remote
from privray.runtime.storage import copy_folder, file_digest, files_under, is_occupied, staged

# Settings that people change before training, and that do not change what the model computes.
_HARMLESS = {"use_cache", "pad_token_id", "dtype", "transformers_version", "architectures", "_name_or_path"}


def as_options(model: Any, tokenizer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """It stands for the stored model that it equals, receipt and all, or else for a copy in the owner's folder."""
    is_adapter = isinstance(model, PeftModel)
    base = model.get_base_model() if is_adapter else model
    has_injected_adapter = hasattr(base, "peft_config") and not is_adapter
    if not isinstance(base, PreTrainedModel) or not base.can_generate() or has_injected_adapter:
        raise InputError("model should be a name, a folder, a transformers language model, or a PeftModel around one")
    if getattr(base.config, "quantization_config", None):
        raise InputError('a model in memory cannot be quantized; give its name as model, with quantize="nf4"')
    if given.get("revision") or any(weight.is_meta for weight in model.parameters()):
        raise InputError("a model in memory takes no revision, and needs all its weights; or give its name as model")
    origin, tokenizer = _origin(base), getattr(tokenizer, "tokenizer", tokenizer)
    stored = _stored_tokenizer(origin)
    if (tokenizer := stored if tokenizer is None else tokenizer) is None:
        raise InputError("this model has no stored tokenizer; give one as processing_class")
    weights = {name.replace(".base_layer", ""): own for name, own in base.state_dict().items() if "lora_" not in name}
    if origin and _reads_alike(tokenizer, stored) and _is_unchanged(base, weights, origin):
        source = origin
    else:
        source = _keep(lambda folder: base.save_pretrained(folder, state_dict=dict(weights)), tokenizer, origin)
    if is_adapter and not _is_fresh(model):
        under = source
        source = _keep(lambda folder: _save_adapter(model, under, folder), tokenizer, None)
        found: dict[str, Any] = {"lora": True}
    elif is_adapter and given.get("peft_config"):
        raise InputError("this model has an adapter already; give it or peft_config, not both")
    else:
        found = {"peft_config": model.active_peft_config} if is_adapter else {}
    if stored and tokenizer.chat_template != stored.chat_template and not given.get("chat_template"):
        found["chat_template"] = tokenizer.chat_template
    return found | {"model": source.name, "revision": source.revision}


def _origin(model: Any) -> ModelSource | None:
    with suppress(InputError):
        if model.name_or_path and not (source := find_model(model.name_or_path)).base:
            load_config(source)
            return source
    return None


def _stored_tokenizer(origin: ModelSource | None) -> Any:
    has_one = origin and any((origin.folder / name).exists() for name in ("tokenizer_config.json", "tokenizer.json"))
    return AutoTokenizer.from_pretrained(origin.folder, trust_remote_code=False) if origin and has_one else None


def _reads_alike(tokenizer: Any, stored: Any) -> bool:
    return stored is not None and (tokenizer.get_vocab(), tokenizer.eos_token) == (stored.get_vocab(), stored.eos_token)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {k: _settings(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _HARMLESS}


def _is_unchanged(model: Any, weights: dict[str, torch.Tensor], origin: ModelSource) -> bool:
    """But for the number format that it was loaded in."""
    stored = type(model).from_pretrained(origin.folder, dtype="auto", use_kernels=False)
    theirs = stored.state_dict()
    return (
        _settings(stored.config.to_dict()) == _settings(model.config.to_dict())
        and theirs.keys() == weights.keys()
        and all(torch.equal(theirs[name].to(own.dtype), own.cpu()) for name, own in weights.items())
    )


def _is_fresh(model: Any) -> bool:
    """Say whether an adapter is as `get_peft_model` leaves it, and so changes nothing yet."""
    state = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    return all("lora_A" in name or ("lora_B" in name and not own.any()) for name, own in state.items())


def _save_adapter(model: Any, base: ModelSource, folder: Path) -> None:
    if model.active_adapter != "default":
        raise InputError('a PeftModel in memory should have its adapter under the name "default"')
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {"base_model_name_or_path": base.name, "revision": base.revision if base.on_hub else None}
    # peft's sets come in an order that differs from process to process, and a resumed run must find the same files.
    config = {name: sorted(own) if isinstance(own, list) else own for name, own in config.items()}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))


def _keep(save: Callable[[Path], None], tokenizer: Any, origin: ModelSource | None) -> ModelSource:
    """Under a digest of its files, so that the same model is kept once and `resume` finds it."""
    with tempfile.TemporaryDirectory(dir=_local_room()) as name:
        save(folder := Path(name))
        tokenizer.save_pretrained(folder)
        if origin:
            copy_processor(origin.folder, folder)
        write_origin(folder, inherited_receipts(origin) if origin else [])
        files = [file_digest(folder / file) for file in files_under(folder) if file != "README.md"]
        place = owner_folder("models") / hashlib.sha256("".join(files).encode()).hexdigest()[:32]
        if not is_occupied(place):
            with staged(place) as stage:
                copy_folder(folder, stage)
    say(f"The model in memory is not one that is stored, so its lineage is unknown. The run needs its copy in {place}.")
    return find_model(str(place))


def _local_room() -> Path | None:
    """Beside the copy, since the system's temporary folder is often too small for a model."""
    return None if is_remote(folder := owner_folder("models")) else folder
