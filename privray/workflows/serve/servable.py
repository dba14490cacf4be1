"""Decide what may be served, and which engines it runs on."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from privray.artifacts.lineage import require_own_base
from privray.generation.protocols import choose_engine
from privray.ledger.history import now
from privray.models.source import ADAPTER_CONFIG, ModelSource, find_model
from privray.privacy.receipt import RECEIPT, Receipt, has_receipt, read_receipt
from privray.runtime.capacity import Capacity, find_capacity
from privray.runtime.console import warn
from privray.runtime.errors import InputError
from privray.runtime.locations import locate
from privray.runtime.placement import size_replicas
from privray.serving.catalogue import EngineSpec, Placed, ServedModel, Weights
from privray.workflows import verify
from privray.workflows.serve.options import ServeOptions


@dataclass(frozen=True)
class Servable:
    source: ModelSource
    receipt: dict[str, Any] | None
    reference: ModelSource | None
    unscored_because: str | None


def check_runs(options: ServeOptions) -> dict[str, Servable]:
    """Check each run, and give them by the names that clients will use."""
    choose_engine(options.engine, 1)
    checked: dict[str, Servable] = {}
    for given in options.runs:
        name, location = _named(given)
        if name in checked:
            raise InputError(f"two models would be named {name!r}; give each as NAME=RUN")
        checked[name] = _check(location, options)
    return checked


def _named(given: str) -> tuple[str, str]:
    name, is_named, location = given.partition("=")
    if is_named and name and location and "/" not in name and not Path(given).expanduser().exists():
        return name, location
    folder = locate(given)
    if not folder.is_dir():
        return given, given
    return (folder.parent if folder.name == "model" else folder).name, given


def _check(location: str, options: ServeOptions) -> Servable:
    folder = locate(location)
    if has_receipt(folder) and read_receipt(folder).base_model is None:
        raise InputError(f"{location} holds no finished model; give the --out of `privray align`")
    source = find_model(location)
    if source.is_classifier:
        raise InputError(f"{location} is a reward model, which writes no text; use it as a --judge or in `synth`")
    folder = folder if has_receipt(folder) else source.place
    if not has_receipt(folder):
        if options.public_key or not options.allow_non_private:
            cure = "--public-key asks for one" if options.public_key else "add --allow-non-private to serve it"
            raise InputError(f"{location} has no receipt, so nothing says that it is private; {cure}")
        return Servable(source, None, None, "it has no receipt to name a reference")
    if erasures := verify.require_verified(folder, "it is not served", options.ledger, options.public_key):
        raise InputError(f"{location} is not served. {erasures[0]}")
    receipt = read_receipt(folder)
    if not receipt.is_private and not options.allow_non_private:
        raise InputError(f"{location} is not private, or comes from a model that is not; add --allow-non-private")
    document = json.loads((folder / RECEIPT).read_bytes())
    require_own_base(source, receipt, location)
    try:
        return Servable(source, document, _reference(folder, receipt), None)
    except InputError as error:
        return Servable(source, document, None, str(error))


def _reference(folder: Path, receipt: Receipt) -> ModelSource:
    training = receipt.facts.training
    if not training or not receipt.base_model:
        raise InputError("it was not trained by DPO")
    if not training.sft:
        return find_model(receipt.base_model.name, receipt.base_model.revision)
    if not any(name.startswith("reference/") for name in receipt.files):
        raise InputError("its reference is in the run's folder, and it was served without that")
    return find_model(str(folder / "reference"))


def place(
    checked: dict[str, Servable], options: ServeOptions, serving: list[ServedModel], *, on_cluster: bool
) -> list[ServedModel]:
    """Models on the same full weights share an engine. One that only a reference needs starts at its first use."""
    if not checked:
        return []
    capacity = find_capacity()
    policies = [servable.source for servable in checked.values()]
    every = policies + [servable.reference for servable in checked.values() if servable.reference]
    running = {spec.key: spec for model in serving for spec in model.engines}
    specs: dict[str, EngineSpec] = {}
    for weights in {source.weights.revision: source.weights for source in every}.values():
        on_it = [source for source in every if source.weights.revision == weights.revision]
        spec = _spec(weights, on_it, options, capacity, on_cluster)
        specs[weights.revision] = spec if set(on_it) & set(policies) else replace(spec, min_replicas=0)
    held = running | {spec.key: spec for spec in specs.values()}
    if not _fit(list(held.values()), capacity):
        raise InputError(
            f"these models{', beside those that run until the swap is over,' if running else ''} need more than Ray's "
            f"{capacity.total('GPU'):g} GPUs and {capacity.total('CPU'):g} CPUs; lower --min-replicas, "
            "--gpus-per-replica or --threads"
        )

    def placed(source: ModelSource) -> Placed:
        return Placed(Weights(source.name, source.revision), specs[source.weights.revision])

    models = []
    for name, servable in checked.items():
        reference, reason = servable.reference, servable.unscored_because
        if reference and not (spec := specs[reference.weights.revision]).min_replicas:
            started = held | {spec.key: replace(spec, min_replicas=1)}
            if _fit(list(started.values()), capacity):
                held = started
            else:
                reference, reason = None, "there is no room for its reference"
        if reason and servable.receipt:
            warn(f"/v1/score is off for {name}, because {reason}.")
        created = servable.receipt["created"] if servable.receipt else now()
        behind = placed(reference) if reference else None
        models.append(ServedModel(name, created, placed(servable.source), servable.receipt, behind, reason))
    return models


def _spec(
    weights: ModelSource, on_it: list[ModelSource], options: ServeOptions, capacity: Capacity, on_cluster: bool
) -> EngineSpec:
    from privray.generation.local import why_not_on_vllm
    from privray.models.loading import load_config, position_limit

    engine = choose_engine(options.engine, 1)
    most, gpus, threads = size_replicas(
        capacity,
        options.min_replicas,
        options.max_replicas,
        options.gpus_per_replica,
        options.threads,
        on_cluster=on_cluster,
    )
    if gpus > 1 and engine != "vllm":
        raise InputError("--gpus-per-replica above 1 needs vLLM")
    adapters = [json.loads((source.folder / ADAPTER_CONFIG).read_bytes()) for source in on_it if source.base]
    if any(adapter.get("peft_type") != "LORA" or adapter.get("use_dora") for adapter in adapters):
        raise InputError(f"an adapter on {weights.name} is not plain LoRA; merge it into its base first")
    if engine == "vllm" and (reason := next(filter(None, map(why_not_on_vllm, on_it)), None)):
        raise InputError(f"{reason}; use --engine transformers")
    return EngineSpec(
        weights=Weights(weights.name, weights.revision),
        engine=engine,
        context=min(options.max_context, position_limit(load_config(weights).get_text_config())),
        # Only vLLM must know this beforehand. Room to spare lets later adapters join the same engine.
        max_lora_rank=max([64, *(adapter["r"] for adapter in adapters)]) if adapters and engine == "vllm" else 0,
        gpus=gpus,
        # On one machine nothing else asks Ray for the cores, and the engines share them.
        cpus=threads if on_cluster else 0,
        threads=threads,
        min_replicas=options.min_replicas,
        max_replicas=most,
        max_concurrent=options.max_concurrent or (1024 if engine == "vllm" and gpus else 32),
        max_queued=options.max_queued,
    )


def _fit(specs: list[EngineSpec], capacity: Capacity) -> bool:
    def has_room(resource: str, each: list[float]) -> bool:
        needed = sum(spec.min_replicas * amount for spec, amount in zip(specs, each, strict=True))
        return needed <= capacity.total(resource) and max(each) <= capacity.largest(resource)

    return capacity.can_grow or (has_room("GPU", [s.gpus for s in specs]) and has_room("CPU", [s.cpus for s in specs]))
