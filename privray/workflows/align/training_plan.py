"""From `align`'s options to a training plan: check the model, fill in the defaults, prepare the tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.artifacts.specs import began_in_first_formats
from privray.data.pairs import Comparison
from privray.data.snapshot import SAMPLED_PAIRS
from privray.mechanisms.dp_sgd.hooks import require_no_memory
from privray.mechanisms.dp_sgd.plan import DEFAULT_CLIP_NORM
from privray.methods import DEFAULT_ENCODER, NO_ENCODER, Votes, encoder_or_usual, usual_encoder
from privray.models.loading import has_fused_experts, load_config, load_model, position_limit
from privray.models.lora import ALL_LINEAR, Lora, require_trainable
from privray.models.policy import why_not_packed
from privray.models.sizing import ModelSize
from privray.models.source import ModelSource
from privray.models.tokenizing import PairEncoder, load_tokenizer
from privray.objectives import Objective
from privray.reward.embedding import write_features
from privray.reward.encoder import Describers, Encoder
from privray.reward.teacher import MOST_DIRECTIONS, Described
from privray.runtime.console import is_log_shared, say, tell_owner
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder
from privray.runtime.locations import is_remote
from privray.runtime.placement import Workers
from privray.runtime.storage import is_occupied
from privray.training.plan import PrivateVotes, ReleasedVotes, Stage, TrainingData, TrainingPlan
from privray.training.preparation import tokenize
from privray.workflows.align.choosing import encoder_at_hand
from privray.workflows.align.options import AlignOptions
from privray.workflows.align.splitting import split_rows
from privray.workflows.align.step_size import Evidence, learning_rate


@dataclass(frozen=True)
class CheckedModel:
    """A model that is known to load, with a tokenizer and a length that suit it.

    `fallback_reason` is what keeps it off the packed path, if anything does.
    """

    source: ModelSource
    config: Any
    encoder: PairEncoder
    fallback_reason: str | None

    @staticmethod
    def check(source: ModelSource, options: AlignOptions, role_orders: Iterable[Sequence[str]]) -> "CheckedModel":
        source = replace(source, chat_template=options.chat_template or source.chat_template)
        whole = load_config(source)
        config = whole.get_text_config()
        limit = position_limit(config)
        if options.max_length and options.max_length > limit:
            raise InputError(f"--max-length {options.max_length} is past the model's {limit} positions")
        encoder = PairEncoder(load_tokenizer(source), options.max_length or min(1024, limit))
        encoder.require_roles(role_orders)
        # Cheap, as the weights are only mapped, and experts not even that. A damaged file, or an adapter that does
        # not fit, shows here, before anything is spent.
        only_shapes = has_fused_experts(whole)
        model = options.kind.start(source, "auto", options.adapter, packed=False, only_shapes=only_shapes).model
        if not options.kind.writes_text:
            # A classifier's loader makes up the weights that it does not find.
            load_model(source, only_shapes=only_shapes)
        if source.base is not None:
            _require_trainable_adapter(model, source, options, len(encoder.tokenizer))
        elif len(encoder.tokenizer) > model.get_input_embeddings().weight.shape[0]:
            raise InputError(f"model {source.name!r} has a tokenizer with more tokens than it has embeddings")
        if options.quantize and model.active_peft_config.target_parameters:
            raise InputError("--quantize cannot pack experts that LoRA adapts; name linear layers with --lora-targets")
        fallback_reason = why_not_packed(whole, encoder.max_length)
        if options.protects_text:
            fallback_reason = _check_clipping(source, options, fallback_reason)
        return CheckedModel(source, config, encoder, fallback_reason)

    def require_distinct(self, sample: Iterable[Comparison], count: int) -> None:
        """Refuse pairs that nearly all lose their difference to `--max-length`, and warn if some do."""
        share, words = self.encoder.alike_once_cut(list(islice(sample, SAMPLED_PAIRS)), count)
        if share > 0.9:
            raise InputError(
                f"nearly every pair has two equal responses once it is cut to --max-length {self.encoder.max_length}, "
                "so there is nothing to learn from; give a larger one"
            )
        if share:
            tell_owner(f"WARNING: {words}")


def _check_clipping(source: ModelSource, options: AlignOptions, fallback_reason: str | None) -> str | None:
    if fallback_reason:
        require_no_memory(load_model(source))
    return "--clipping opacus asks for it" if options.clipping == "opacus" else fallback_reason


def _require_trainable_adapter(model: Any, source: ModelSource, options: AlignOptions, tokens: int) -> None:
    require_trainable(model, source, tokens)
    own = model.active_peft_config
    differs = options.lora_rank not in (None, own.r) or options.lora_alpha not in (None, own.lora_alpha)
    if not options.adapter or differs or options.given("lora_targets", "peft_config"):
        raise InputError(
            f"{source.name} is a LoRA adapter of rank {own.r}; train it further with --lora, which keeps its rank, α "
            "and layers, or merge it first with `privray export`"
        )


def _objective(options: AlignOptions) -> Objective:
    assert options.objective
    return options.kind.objective(options.objective)


def with_defaults(
    options: AlignOptions,
    model: CheckedModel,
    pairs: int,
    evidence: Evidence,
    workers: Workers,
    *,
    has_flips: bool = True,
) -> AlignOptions:
    """Fix every setting that shapes the result, so that `config.yaml` repeats the run."""
    if options.rounds:
        options = _for_rounds(options, has_flips=has_flips)
        pairs, evidence = options.round_prompts or pairs, Evidence()
    method = options.privacy_method
    schedule, is_dp_sgd = method.rules.with_schedule(options.schedule, pairs), method.protects_text
    options = options.model_copy(update={"batch_size": schedule.batch_size, "epochs": schedule.epochs})
    assert options.batch_size
    held_out = 0 if method.trains_on is Votes.PRIVATE or options.takes_conversations else options.validation_pairs
    if held_out is None:
        trained = min(pairs, options.max_steps * options.batch_size) if options.max_steps else pairs
        held_out = min(1000, max(4, trained // 10)) if pairs >= 20 else 0
    if held_out >= pairs:
        raise InputError(f"--validation-pairs {held_out} leaves none of the {pairs} pairs to train on")
    if options.precision == "bf16" and workers.use_gpu and not workers.has_bf16:
        raise InputError("--precision bf16 needs a GPU of compute capability 8.0 or later")
    objective = _objective(options)
    # The teacher compares two responses.
    denoise = bool(method.correction) and not (options.loss or objective.takes_thumbs) and options.denoise is not False
    defaults = {
        "model": model.source.name,
        "revision": model.source.revision,
        "denoise": denoise if method.correction else None,
        "loss": options.loss
        or (None if denoise or options.rounds else method.correction and (objective.correction or method.correction)),
        **_adapter_defaults(options, model.source),
        **({"encoder": _teachers_encoder(options)} if denoise and has_flips else {}),
        "clip_norm": options.clip_norm or (DEFAULT_CLIP_NORM if is_dp_sgd else None),
        "max_length": model.encoder.max_length,
        "validation_pairs": held_out,
        "precision": options.precision or ("bf16" if workers.has_bf16 else "fp32"),
    }
    options = options.model_copy(update=defaults)
    rate = options.learning_rate or learning_rate(options, model.source, model.config.hidden_size, evidence)
    if options.rounds and not options.learning_rate:
        # Later rounds spend KL better, so the first leaves them most of it. Their rates follow from what it measures.
        rate = float(f"{0.8 * rate / options.rounds**0.5:.1e}")
    return options.model_copy(update={"learning_rate": rate})


def _for_rounds(options: AlignOptions, *, has_flips: bool) -> AlignOptions:
    usual: dict[str, Any] = {"kl": 8.0, "round_prompts": 512, "candidates": 4, "batch_size": 16}
    fixed: dict[str, Any] = {name: getattr(options, name) or value for name, value in usual.items()}
    if has_flips and options.privacy_method.trains_on is Votes.RELEASED:
        # The reward for flipped votes is fitted after the charge, so its models are tried now.
        models = Describers.find(encoder_or_usual(options.encoder), options.prior)
        Encoder(models, models.default_features(), may_use_gpu=False)
        fixed["encoder"] = models.encoder.name
    return options.model_copy(update=fixed | {"validation_pairs": 0, "denoise": False})


def _teachers_encoder(options: AlignOptions) -> str:
    """Check the teacher's models now, before anything is spent."""
    name = options.encoder or (usual_encoder() or DEFAULT_ENCODER if options.prior else encoder_at_hand())
    if name is None or name == NO_ENCODER:
        return NO_ENCODER
    models = Describers.find(name, options.prior)
    if options.encoder or options.prior:
        Encoder(models, models.default_features(), may_use_gpu=False)
    return models.encoder.name


def _described(options: AlignOptions, data: ReleasedVotes, rows: NDArray[np.int64], folder: Path) -> Described | None:
    """A run that names no encoder began before the teacher read one."""
    if options.encoder is None or options.encoder == NO_ENCODER:
        return None
    models = Describers.find(options.encoder, options.prior)
    affordable = min(float(np.square(1 - 2 * data.flips[rows]).sum()), MOST_DIRECTIONS)
    with (folder / "described").open("wb") as file:
        basis = write_features(models, data.pairs, rows, affordable, file)
    return Described(folder / "described", basis.blocks)


def _adapter_defaults(options: AlignOptions, source: ModelSource) -> dict[str, Any]:
    lora = options.adapter
    if lora is None or source.base or options.peft_config:
        return {"lora": lora is not None}
    alpha, targets = lora.alpha or 2.0 * lora.rank, options.lora_targets or [ALL_LINEAR]
    return {"lora": True, "lora_rank": lora.rank, "lora_alpha": alpha, "lora_targets": targets}


def _adapter(options: AlignOptions) -> Lora | None:
    """A run that names no targets began when peft chose them, and its checkpoints hold those layers."""
    lora = options.adapter
    return lora and (lora if lora.targets or lora.settings else replace(lora, settings={"target_modules": ALL_LINEAR}))


def make_plan(
    options: AlignOptions,
    model: CheckedModel,
    workers: Workers,
    data: TrainingData,
    *,
    out: Path,
    state: Path,
    scratch: Path,
) -> TrainingPlan:
    """`options` has its defaults filled in. `state` lasts until the run is finished; `scratch` does not."""
    assert options.batch_size and options.max_length and options.precision and options.beta
    split = split_rows(options, data.pairs, first_formats=not options.rounds and began_in_first_formats(out))
    used, held_out, has_secret_text = split.train, split.validation, options.protects_text
    if isinstance(data, PrivateVotes):
        steps = data.mechanism.steps // (2 if options.sft and has_secret_text else 1)
    else:
        steps = options.privacy_method.rules.steps_per_stage(options.schedule, split.available)
    # Where the text is secret, so is any exact count of it.
    tell = tell_owner if has_secret_text else say
    tokens = tokenize(
        data.pairs, {"train": used, "validation": held_out}, model.source, options.max_length, scratch, tell
    )
    what = "conversations" if options.takes_conversations else "thumbs" if _objective(options).takes_thumbs else "pairs"
    tell(
        f"Training on {len(used):,} {what} for {steps:,} steps of {options.batch_size}; {len(held_out):,} are held out."
    )
    if model.fallback_reason:
        say(f"Using the slower padded path, because {model.fallback_reason}.")
    row_tokens = options.row_tokens or workers.row_tokens
    recompute, spare_bytes = bool(options.activation_checkpointing), 0
    if workers.use_gpu:
        shape = options.pass_shape(workers.count, row_tokens, is_bf16=options.precision == "bf16")
        size = ModelSize.of(load_config(model.source))
        recompute, spare_bytes = size.fit(shape, workers.gpu_memory, options.activation_checkpointing)
    stages = _stages(options, model.source, data, steps, out, state)
    is_taught = stages[-1].denoise and not is_occupied(stages[-1].output)
    return TrainingPlan(
        described=_described(options, data, np.sort(used), scratch)
        if is_taught and isinstance(data, ReleasedVotes)
        else None,
        data=data,
        train_rows=np.sort(used),
        validation_rows=held_out,
        validation_prompts=split.prompts,
        stages=stages,
        train_tokens=tokens["train"],
        validation_tokens=tokens["validation"],
        out=out,
        progress_file=scratch / "progress.jsonl",
        batch_size=options.batch_size,
        beta=options.beta,
        max_length=options.max_length,
        seed=options.seed,
        lora=_adapter(options),
        quantize=options.quantize,
        spare_bytes=spare_bytes,
        related_batches=options.related_batches,
        packed=model.fallback_reason is None,
        precision=options.precision,
        row_tokens=row_tokens,
        activation_checkpointing=recompute,
        checkpoint_every=options.checkpoint_every,
        shows_progress=not (has_secret_text and is_log_shared()),
        model_kind=options.kind.name,
    )


def _stages(
    options: AlignOptions, start: ModelSource, data: TrainingData, steps: int, out: Path, state: Path
) -> tuple[Stage, ...]:
    assert options.learning_rate and options.objective
    rate, has_flips = options.learning_rate, isinstance(data, ReleasedVotes) and bool(data.flips.any())
    correction, denoise = options.loss if has_flips else None, has_flips and bool(options.denoise)
    if options.takes_conversations:
        return (Stage("sft-chosen", start, out / "model", steps, 0, rate, None),)
    # SQLite needs a file system.
    cache = None if options.protects_text or is_remote(state) else state / "reference.sqlite"
    if not options.sft:
        # Only released text is public, and only a starting model is met again in other runs.
        cache = owner_folder("cache") / "reference-1.sqlite" if cache and isinstance(data, ReleasedVotes) else cache
        return (Stage(options.objective, start, out / "model", steps, 0, rate, cache, correction, denoise),)
    # Under a guarantee for votes, SFT on the winner would give every vote away.
    hides_votes = has_flips or (isinstance(data, PrivateVotes) and not data.has_secret_text)
    # A thumb that is down has no winner to imitate.
    reads_no_vote = hides_votes or _objective(options).takes_thumbs
    tuned = start.trained_into(out / "reference", lora=options.lora)
    return (
        Stage("sft-both" if reads_no_vote else "sft-chosen", start, tuned.place, steps, 0, rate, None),
        Stage(options.objective, tuned, out / "model", steps, steps, rate, cache, correction, denoise),
    )
