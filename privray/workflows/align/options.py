"""The options of `privray align` and `privray fit-reward`, and the parts of them that other commands take too."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from privray.methods import (
    ALIGN_METHODS,
    DP_SGD,
    METHODS,
    NO_ENCODER,
    PRIVDPO,
    Method,
    Settings,
    Votes,
    taking,
)
from privray.models.lora import DEFAULT_RANK, Lora
from privray.models.sizing import PassShape
from privray.objectives import CORRECTIONS, OBJECTIVES
from privray.objectives.losses import FINE_TUNING, SFT
from privray.runtime.errors import InputError
from privray.training.kinds import POLICY, REWARD_MODEL, ModelKind
from privray.workflows.align.peft_settings import PeftSettings
from privray.workflows.options import (
    COMMAS,
    ONCE,
    AlsoTakes,
    BatchSize,
    ClipNorm,
    Count,
    Editions,
    EncoderName,
    Engine,
    GivenDelta,
    Location,
    MaxLength,
    MaxNewTokens,
    Options,
    Positive,
    PriorName,
    Revision,
    RowTokens,
    SharedPrompts,
    SpendingOptions,
    Template,
    Words,
    flag,
)

# The choices come from the tables, which a type checker cannot read.
if TYPE_CHECKING:
    MethodName = str
    ObjectiveName = str
    PolicyObjectiveName = str
    CorrectionName = str
    RewardObjectiveName = str
else:
    PolicyObjectiveName = Literal[*POLICY.objectives]
    RewardObjectiveName = Literal[*REWARD_MODEL.objectives]
    MethodName, ObjectiveName, CorrectionName = Literal[ALIGN_METHODS], Literal[*OBJECTIVES], Literal[*CORRECTIONS]


class ScheduleOptions(Options):
    """What the noise depends on, beside ε and the size of the data."""

    method: MethodName = Field(
        PRIVDPO.name,
        description="the privacy method: privdpo and central protect votes, and dp-sgd the text too. The others are "
        "baselines to compare with, and dpo is not private (default: privdpo, or central if each person is protected "
        "and that keeps more)",
    )
    delta: GivenDelta = None
    sft: bool = Field(False, description="fine-tune on the responses first, within the same budget")
    epochs: Count | None = Field(None, description="passes over the data, all for one ε (default: 1; dp-sgd: 3)")
    max_steps: Count | None = Field(
        None, description="the most steps in each stage; with --epochs, the fewer wins (default: no limit)"
    )
    batch_size: BatchSize = None

    @property
    def privacy_method(self) -> Method:
        return METHODS[self.method]

    def scheduled(self, settings: Settings) -> Settings:
        return replace(
            settings,
            delta=self.delta,
            sft=self.sft,
            epochs=self.epochs,
            max_steps=self.max_steps,
            batch_size=self.batch_size,
        )

    def _require_own_options(self) -> None:
        for name in self.given(*filter(taking, type(self).model_fields)):
            if name not in self.privacy_method.own_options and getattr(self, name) is not False:
                owners = " or ".join(owner for owner in taking(name) if owner in ALIGN_METHODS)
                raise ValueError(f"{flag(name)} is for --method {owners}, not {self.method}")


class TrainingOptions(ScheduleOptions):
    revision: Revision = None
    chat_template: Template | None = Field(
        None, description="a Jinja file that lays out conversations (default: the model's own chat template)"
    )
    objective: ObjectiveName | None = Field(
        None, description="the preference loss that training minimizes (default: dpo for pairs, kto for thumbs)"
    )
    loss: CorrectionName | None = Field(
        None,
        description="correct for flips this way, with no teacher "
        "(default: likelihood, under --no-denoise; kto and orpo: unbiased)",
    )
    denoise: bool | None = Field(
        None,
        description="let a teacher that is fitted to the released votes label each pair, and keep the best "
        "checkpoint; this is free (default: on for PrivDPO on pairs, unless --loss is given)",
    )
    clip_norm: ClipNorm = None
    clipping: Literal["auto", "opacus"] | None = Field(
        None,
        description="how DP-SGD finds each pair's gradient: opacus takes linear layers' and embeddings' from Opacus, "
        "as a slower second opinion (default: auto)",
    )
    lora: bool = Field(False, description="train a LoRA adapter, not every weight")
    lora_rank: Count | None = Field(None, description="the rank of the LoRA adapter; implies --lora (default: 16)")
    lora_alpha: Positive | None = Field(
        None,
        description="LoRA's α: the adapter's output is scaled by α over its rank; implies --lora "
        "(default: twice the rank)",
    )
    lora_targets: Annotated[list[str], COMMAS, ONCE, AlsoTakes(str)] = Field(
        [],
        description="the layers that LoRA adapts, as in q_proj,v_proj; implies --lora "
        "(default: every linear layer inside the language model, but not its routers or fused experts)",
    )
    peft_config: PeftSettings | None = Field(
        None,
        description="LoRA as peft describes it: an adapter_config.json, or in Python a LoraConfig; implies --lora "
        "(default: the --lora flags decide)",
    )
    quantize: Literal["nf4"] | None = Field(
        None,
        description="hold the frozen weights in 4 bits while training, as QLoRA does; implies --lora "
        "(default: they stay in --precision)",
    )
    related_batches: bool = Field(
        False,
        description="batch pairs that start alike together, so that their common tokens run once; quicker where the "
        "data repeats itself, but each step sees less variety",
    )
    workers: Count | None = Field(
        None, description="how many FSDP workers train the model (default: one for each GPU, or else 1)"
    )
    learning_rate: Positive | None = Field(
        None, description="the peak learning rate (default: chosen by the model and the votes)"
    )
    beta: Positive | None = Field(
        None,
        description="the objective's β; in DPO, a larger one keeps the model closer to its reference "
        "(default: 0.1; dpo with --rounds: 0.5; simpo: 2; orpo: 1)",
    )
    max_length: MaxLength = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(
        0, description="fixes shuffling and initialization, never privacy noise"
    )
    validation_pairs: Annotated[int, Field(ge=0)] | None = Field(
        None,
        description="how many pairs are held out for validation (default: a tenth of those trained on, up to 1000)",
    )
    precision: Literal["bf16", "fp32"] | None = Field(
        None, description="the number format that training computes in (default: bf16 on GPUs, fp32 on CPUs)"
    )
    row_tokens: RowTokens = None
    activation_checkpointing: bool | None = Field(
        None, description="recompute activations to save memory (default: if they would not fit a GPU)"
    )

    @model_validator(mode="after")
    def _the_adapter_is_described_once(self) -> Self:
        if self.peft_config and (given := self.given("lora_rank", "lora_alpha", "lora_targets")):
            raise ValueError(f"--peft-config has its own {flag(given[0])}; give one of them")
        return self

    def pass_shape(self, workers: int, row_tokens: int, *, is_bf16: bool) -> PassShape:
        rank = self.adapter.rank if self.adapter else 0
        shape = PassShape(workers, rank, 2 if is_bf16 else 4, self.row_tokens or row_tokens, bool(self.quantize))
        return shape.for_dp_sgd(self.max_length or 1024) if self.privacy_method.protects_text else shape

    @property
    def adapter(self) -> Lora | None:
        """The new adapter that these options ask for, if they ask for LoRA at all."""
        if self.peft_config:
            return Lora(self.peft_config["r"], self.peft_config["lora_alpha"], settings=self.peft_config)
        if not self.given("lora", "lora_rank", "lora_alpha", "lora_targets", "quantize"):
            return None
        return Lora(self.lora_rank or DEFAULT_RANK, self.lora_alpha, tuple(self.lora_targets))


FOR_ROUNDS = ("prompts", "allow_shared_prompts", "kl", "round_prompts", "candidates", "max_new_tokens", "engine")


class AlignOptions(TrainingOptions, SpendingOptions):
    command: ClassVar[str] = "align"
    kind: ClassVar[ModelKind] = POLICY

    model: Location = Field(description="the model to train: a hub name, a model's folder or a run's folder")
    objective: PolicyObjectiveName | None = Field(
        None,
        description="the loss that training minimizes; sft fine-tunes on conversations with no votes, by dp-sgd "
        "(default: dpo for pairs, kto for thumbs)",
    )
    encoder: EncoderName = None
    prior: PriorName = None
    editions: Editions = None
    rounds: Annotated[Count, Field(le=999)] | None = Field(
        None,
        description="train for this many rounds on the model's own answers, as the private reward ranks them; this "
        "is free (default: train on the data's pairs)",
    )
    prompts: Location | None = Field(
        None, description="with --rounds, a file of public prompts (default: the data's own, if they are published)"
    )
    allow_shared_prompts: SharedPrompts = False
    kl: Positive | None = Field(
        None, description="with --rounds, how far to move the model, in nats an answer (default: 8)"
    )
    round_prompts: Annotated[int, Field(ge=8)] | None = Field(
        None, description="how many prompts are answered in each round (default: 512)"
    )
    candidates: Annotated[int, Field(ge=2, le=128)] | None = Field(
        None, description="with --rounds, how many answers the reward chooses among for each prompt (default: 4)"
    )
    max_new_tokens: MaxNewTokens = None
    engine: Engine = None
    checkpoint_every: Count | None = Field(
        None, description="steps between checkpoints (default: one every 10 minutes)"
    )
    report_to: Words = Field(
        [],
        description="send the public metrics to tensorboard[=DIR], mlflow[=URI] or wandb "
        "(default: only to metrics.jsonl)",
    )
    resume: bool = Field(False, description="go on with the run in --out, at no new cost")

    @model_validator(mode="before")
    @classmethod
    def _conversations_have_one_private_method(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"method": DP_SGD.name} | values if values.get("objective") == SFT else values

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        self._require_suited_to_conversations()
        self._require_own_options()
        self._require_suited_to_rounds()
        method = self.privacy_method
        if self.denoise and self.loss:
            raise ValueError("--denoise takes the place of --loss; give one of them")
        has_no_teacher = method.correction and not self.rounds and (self.loss or self.denoise is False)
        if has_no_teacher and (given := self.given("encoder", "prior")):
            raise ValueError(f"{flag(given[0])} is for the teacher, which --loss and --no-denoise turn off")
        if self.prior and self.encoder == NO_ENCODER:
            raise ValueError("--prior needs an --encoder beside it")
        if self.epsilon and not method.is_private:
            raise ValueError(f"--method {method.name} is not private, so it takes no --epsilon")
        if self.validation_pairs and method.trains_on is Votes.PRIVATE:
            raise ValueError(f"--validation-pairs would publish true votes under {method.name}; use `privray evaluate`")
        if self.drop_quoting_rows and method.protects_text:
            raise ValueError(
                f"--drop-quoting-rows lets one record remove others, which {method.name}'s guarantee cannot allow"
            )
        if self.related_batches and method.protects_text:
            raise ValueError(f"--related-batches is not for --method {method.name}, whose batches are Poisson samples")
        if method.needs_dpo_slope and self.objective and not self.kind.objective(self.objective).has_dpo_slope:
            raise ValueError(f"--method {method.name} perturbs DPO's own slope, so it cannot train {self.objective}")
        return self

    @property
    def takes_conversations(self) -> bool:
        return self.objective == SFT

    def _require_suited_to_conversations(self) -> None:
        if not self.takes_conversations:
            return
        if self.is_private and not self.protects_text:
            raise ValueError(
                f"--method {self.method} protects votes and not text, and --objective sft has only text; "
                f"use --method {DP_SGD.name}"
            )
        if given := [name for name in ("sft", "rounds", "validation_pairs") if getattr(self, name)]:
            raise ValueError(f"{flag(given[0])} is for training on votes, and has no part in --objective sft")
        if self.beta not in (None, FINE_TUNING.default_beta):
            raise ValueError("--beta is for training on votes, and has no part in --objective sft")

    def _require_suited_to_rounds(self) -> None:
        if not self.rounds:
            if given := self.given(*FOR_ROUNDS):
                raise ValueError(f"{flag(given[0])} needs --rounds")
        elif not self.privacy_method.releases:
            raise ValueError(
                f"--rounds needs a reward, which --method {self.method} does not release; run `privray fit-reward` "
                "with that method, and give its folder"
            )
        elif given := [name for name in ("sft", "loss", "denoise", "validation_pairs") if getattr(self, name)]:
            raise ValueError(f"{flag(given[0])} is for training on the data's pairs, and has no part in --rounds")

    @property
    def schedule(self) -> Settings:
        """The settings that fix the steps. A run on a release needs no ε for those."""
        return self.scheduled(Settings(epsilon=self.epsilon or math.inf))

    @property
    def settings(self) -> Settings:
        settings = self.scheduled(super().settings)
        settings = replace(settings, encoder=self.encoder, prior=self.prior, editions=self.editions)
        return replace(settings, clip_norm=self.clip_norm, clipping=self.clipping, seed=self.seed)

    def with_objective(self, *, is_thumbs: bool = False) -> Self:
        """With the objective and the β that are the defaults for such data, where none was given."""
        name = self.objective or self.kind.objectives_for(is_thumbs=is_thumbs)[0]
        # A round's votes are plentiful, and a tighter hold spends less of its KL on their noise.
        usual = 0.5 if self.rounds and name == "dpo" else self.kind.objective(name).default_beta
        return self.model_copy(update={"objective": name, "beta": self.beta or usual})

    def suited_to(self, *, is_thumbs: bool) -> Self:
        """Fill in the objective and β, once sure that these options can train on such data."""
        # The model's own answers are trained on as pairs, whatever the reward was fitted to.
        is_thumbs = is_thumbs and not self.rounds
        suitable, feedback = self.kind.objectives_for(is_thumbs=is_thumbs), "thumbs" if is_thumbs else "pairs"
        if self.objective not in (None, *suitable):
            cure = f"choose from {', '.join(suitable)}"
            raise InputError(f"--objective {self.objective} cannot train on {feedback}, which this data has; {cure}")
        if is_thumbs and self.privacy_method.needs_dpo_slope:
            raise InputError(f"--method {self.method} perturbs DPO's own slope, so it cannot train on thumbs")
        if is_thumbs and self.denoise:
            raise InputError("--denoise needs pairs of responses, and this data has thumbs")
        return self.with_objective(is_thumbs=is_thumbs)


class FitRewardOptions(AlignOptions):
    # A reward model has no reference, to fine-tune first or to stay close to.
    lacks: ClassVar = dict.fromkeys(["rounds", *FOR_ROUNDS]) | {
        "sft": False,
        "beta": 1.0,
        "allow_shared_prompts": False,
    }
    command: ClassVar[str] = "fit-reward"
    kind: ClassVar[ModelKind] = REWARD_MODEL

    model: Location = Field(
        description="the language model that gets a reward head: a hub name, a model's folder or a run's folder"
    )
    objective: RewardObjectiveName | None = Field(
        None,
        description="the loss that training minimizes (default: bradley-terry for pairs, logistic for thumbs)",
    )


# By the command that a run's `config.yaml` names.
RUN_OPTIONS = {options.command: options for options in (AlignOptions, FitRewardOptions)}
