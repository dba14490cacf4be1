"""`--peft-config`: peft's description of a LoRA adapter, as plain values that `config.yaml` can hold."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator

from privray.workflows.options import AlsoTakes

_HONOURED = {
    "r",
    "lora_alpha",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "init_lora_weights",
}
# These follow from the model and the command. Dropout is off in training, as it is in TRL's preference trainers.
_PASSED_OVER = {
    "task_type",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "fan_in_fan_out",
    "lora_dropout",
}


class PeftConfig(Protocol):
    def to_dict(self) -> dict[Any, Any]: ...


def _read(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value.to_dict() if hasattr(value, "to_dict") else value
    try:
        return json.loads(Path(value).expanduser().read_bytes())
    except (OSError, ValueError):
        raise ValueError(f"{value} is not a readable JSON file") from None


def _as_settings(value: Any) -> dict[str, Any]:
    from peft import LoraConfig

    given, defaults = _read(value), LoraConfig().to_dict()
    if not isinstance(given, dict) or given.get("peft_type", "LORA") != "LORA":
        raise ValueError("should describe a LoRA adapter")
    if set(given.get("modules_to_save") or ()) <= {"score", "classifier"}:
        # A reward model's head is always trained.
        given = given | {"modules_to_save": None}
    changed = {name: own for name, own in given.items() if own != defaults.get(name) and name not in _PASSED_OVER}
    # Other starts change the base's weights, or make the policy differ from its reference.
    if changed.get("init_lora_weights", "gaussian") != "gaussian":
        raise ValueError("should leave init_lora_weights as it is, or set it to gaussian")
    if refused := sorted(changed.keys() - _HONOURED):
        raise ValueError(f"sets {refused[0]}, which PrivRay does not train with; leave it at peft's default")
    settings = {name: defaults[name] for name in ("r", "lora_alpha")} | changed
    if not all(isinstance(settings[name], int | float) and settings[name] > 0 for name in ("r", "lora_alpha")):
        raise ValueError("should have an r and a lora_alpha above zero")
    # peft holds lists as sets, in an order that differs from run to run.
    return {name: sorted(own) if isinstance(own, set | list | tuple) else own for name, own in settings.items()}


PeftSettings = Annotated[
    dict[str, Any], BeforeValidator(_as_settings), AlsoTakes(str | os.PathLike[str]), AlsoTakes(PeftConfig)
]
