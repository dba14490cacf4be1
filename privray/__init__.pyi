# Written by scripts/write_stub.py from the table of commands. Do not edit.
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, type_check_only

from privray.mechanisms.votes.collection import randomize_vote
from privray.runtime.errors import BudgetError, InputError, PrivRayError
from privray.workflows.results import (
    Account,
    AccountList,
    AlignResult,
    BiasResult,
    CoordinatorResult,
    EvaluateResult,
    ExportResult,
    ForgetResult,
    History,
    InspectResult,
    InstanceAuditResult,
    JobList,
    JobOutcome,
    JobState,
    MembershipAuditResult,
    NewToken,
    PlanResult,
    PublicKey,
    ReleaseResult,
    ScrubResult,
    SealResult,
    ServeResult,
    SignOffResult,
    SiloResult,
    SweepResult,
    SynthResult,
    Token,
    TokenList,
    VerifyResult,
    VoteAuditResult,
)

__version__: str
__all__ = [
    "BudgetError",
    "InputError",
    "PrivRayError",
    "align",
    "audit",
    "bias",
    "budget",
    "evaluate",
    "export",
    "federate",
    "fit_reward",
    "forget",
    "inspect",
    "jobs",
    "plan",
    "randomize_vote",
    "release",
    "rewards",
    "scrub",
    "seal",
    "serve",
    "sign_off",
    "submit",
    "sweep",
    "synth",
    "token",
    "trl_tokens",
    "verify",
]

@type_check_only
class RayDataset(Protocol):
    def iter_rows(self) -> Any: ...

@type_check_only
class HuggingFaceDataset(Protocol):
    def with_format(self, type: None, /) -> Any: ...

@type_check_only
class Table(Protocol):
    """A table of pandas, Polars or pyarrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...

@type_check_only
class LoadedModel(Protocol):
    def state_dict(self) -> Any: ...

@type_check_only
class PeftConfig(Protocol):
    def to_dict(self) -> dict[Any, Any]: ...

Dataset: TypeAlias = RayDataset | HuggingFaceDataset | Table

def inspect(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    samples: int | None = 2,
    model: str | PathLike[str] | None = None,
    chat_template: str | PathLike[str] | None = None,
    max_length: int | None = 1024,
) -> InspectResult:
    """Show how a preference file reads, and what its text gives away.

    The counts and samples come from true votes: they are for the owner's eyes. Nothing is charged.

    Args:
        data: private preference data: files, folders, globs or URIs
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        samples: how many pairs to show (default: 2)
        model: show the first example as this model will see it (default: show only the text)
        chat_template: with --model, a Jinja file that lays out conversations (default: the model's own)
        max_length: with --model, the most tokens of a prompt and one response (default: 1024)

    Returns:
        What `privray inspect --json` prints, as a dictionary: shape, files, pairs, ties, annotators,
            annotator_column, id_column, skipped, skipped_reasons, skipped_rows, unused_columns, characters,
            exposed_votes, misread_votes, quoted_rows, repeated_rows, feedback, thumbs_up, as_the_model_sees_it,
            overlapping_rows, samples, warnings.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def scrub(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    out: str | PathLike[str],
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    similarity: float | None = 0.85,
    spacy_model: str | PathLike[str] | None = "en_core_web_sm",
) -> ScrubResult:
    """Remove duplicates, and replace personal details.

    `out` is as private as `data`, and is charged to the same account. Nothing is charged now.

    Args:
        data: private preference data: files, folders, globs or URIs
        out: a new .jsonl or .parquet file, which is as private as the data
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, so that two people's rows never count as duplicates
            (default: one with a name such as worker or user_id)
        max_per_annotator: the most votes to keep from each person (default: all)
        similarity: how alike the prompts and both responses must be for two pairs to be near-duplicates
            (default: 0.85)
        spacy_model: the spaCy model that finds names: an installed one, or its folder (default: en_core_web_sm)

    Returns:
        What `privray scrub --json` prints, as a dictionary: out, pairs, removed, replaced, skipped.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def plan(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset | None = [],
    *,
    ledger: str | PathLike[str] | None = None,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    protect: Literal["person", "row"] | None = None,
    repeats: Literal["once", "separate"] | None = None,
    method: Literal["privdpo", "central", "dp-sgd", "rr", "duchi", "piecewise", "dpo"] | None = "privdpo",
    delta: float | None = None,
    sft: bool | None = False,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    rows: int | None = None,
    epsilon: float | None = None,
    epsilons: float | Sequence[float] | str | None = [],
    annotators: int | None = None,
    account: str | None = None,
    fresh_coins: bool | None = False,
    model: str | PathLike[str] | None = None,
    revision: str | None = None,
    gpu_memory: float | None = 80,
    workers: int | None = None,
    max_length: int | None = None,
) -> PlanResult:
    """Show what an ε buys, and advise on the method; spends nothing.

    Gives the noise that `method` needs for `rows` rows at `epsilon`, as `align` would set it. With `data`, that
    is for the first of `epsilons`, `forecast` has the agreement to expect at each, and `decision` the advice
    and its command. Figures from true votes are not private and are not charged: they go to the owner's folder
    only. With `model`, `memory` estimates which ways of training fit, and with `rows` too, what they would
    take. Neither needs an ε.

    Args:
        data: private preference data, to forecast quality from (default: plan from --rows)
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
            says who voted)
        repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
            once, unless that would leave many out)
        method: the privacy method: privdpo and central protect votes, and dp-sgd the text too. The others are
            baselines to compare with, and dpo is not private (default: privdpo, or central if each person is
            protected and that keeps more)
        delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
        sft: fine-tune on the responses first, within the same budget (default: off)
        epochs: passes over the data, all for one ε (default: 1; dp-sgd: 3)
        max_steps: the most steps in each stage; with --epochs, the fewer wins (default: no limit)
        batch_size: pairs in a step, over all workers (default: chosen by the data's size)
        rows: how many rows the data has, to plan without reading it (default: counted from the data)
        epsilon: the privacy budget ε; smaller is more private (default: with data, advise one)
        epsilons: with data, the values of ε to forecast, as in 0.5,1,2 (default: --epsilon, or else 0.5,1,2)
        annotators: with --rows, how many people voted, to plan for protecting all of each one's votes (default:
            each row is protected alone)
        account: say how many such runs fit on this ledger account (default: no account is read)
        fresh_coins: with data, plan to pay again for rows that were released before (default: off)
        model: say which ways of training this model fit, and how long they take (default: plan privacy alone)
        revision: the hub model's branch, tag or commit (default: main)
        gpu_memory: with --model, one GPU's memory in GiB (default: 80)
        workers: with --model, how many such GPUs there are (default: 1)
        max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)

    Returns:
        What `privray plan --json` prints, as a dictionary: . Where they apply, also: advice, annotators,
            batch_size, best_max_per_annotator, decision, delta, disk_bytes, effective_sample_size, epochs,
            epsilon, epsilon_per_visit, flip_probability, forecast, gpu_hours, hours, max_per_annotator, memory,
            method, modelled, noise_multiplier, rows, runs_left, sampling_rate, saved, steps, unit.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def release(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    out: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    protect: Literal["person", "row"] | None = None,
    repeats: Literal["once", "separate"] | None = None,
    epsilon: float | None = None,
    account: str | None = None,
    fresh_coins: bool | None = False,
    method: Literal["privdpo", "central"] | None = "privdpo",
    delta: float | None = None,
    encoder: str | PathLike[str] | None = None,
    prior: str | PathLike[str] | None = None,
    editions: int | None = None,
    extend: str | PathLike[str] | None = None,
    already_randomized: bool | None = None,
    resume: bool | None = False,
) -> ReleaseResult:
    """Randomize the votes, extend a release, or derive a smaller ε.

    The text is published. Rows that were released before keep their released votes, so only a first release is
    charged. Deriving a smaller ε from a release is free too.

    Args:
        data: private data (files, folders, globs or URIs), or a release
        out: a new or empty folder for the output, or an s3:// URI
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
            says who voted)
        repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
            once, unless that would leave many out)
        epsilon: the privacy budget ε, which private data needs; smaller is more private (default: a release's
            own)
        account: the ledger account to charge (default: the one that knows this data, or a new one)
        fresh_coins: pay again for rows that were released before, with new noise (default: off)
        method: privdpo flips votes at random; central replaces them with the votes of a private reward
            (default: privdpo)
        delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
        encoder: the public sentence encoder or language model that a private reward reads (default:
            PRIVRAY_ENCODER, or else intfloat/e5-small-v2)
        prior: a public reward model or classifier for the private reward to start from (default: none)
        editions: under central, pay once for this many editions, which --extend and `forget` use (default: 1)
        extend: an earlier release to add to, with its settings, at no new cost (default: the one that has any
            of these rows or people, or else a new release)
        already_randomized: flip no votes, because they were randomized at ε when they were cast (default: off,
            or as in the release that is extended)
        resume: do not fail if --out is finished already; an unfinished release is always resumed (default: off)

    Returns:
        What `privray release --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
            ok, problems.

    Raises:
        InputError: an option or a file cannot be used as given.
        BudgetError: the ledger refused the charge.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def forget(
    release: str | PathLike[str],
    *,
    annotator: str | int | Sequence[str | int],
    out: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
) -> ForgetResult:
    """Leave an annotator out of a release, and list what holds them.

    Nothing is charged, though a central release uses one of its editions. Later runs leave these people out,
    and what holds them is refused.

    Args:
        release: a release, a run or synthetic pairs, whose data said who voted
        annotator: the id of a person to leave out
        out: a new or empty folder for the output, or an s3:// URI
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)

    Returns:
        What `privray forget --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
            removed, held_by, may_be_held_by.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def align(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    out: str | PathLike[str],
    model: str | PathLike[str] | LoadedModel,
    ledger: str | PathLike[str] | None = None,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    protect: Literal["person", "row"] | None = None,
    repeats: Literal["once", "separate"] | None = None,
    epsilon: float | None = None,
    account: str | None = None,
    fresh_coins: bool | None = False,
    method: Literal["privdpo", "central", "dp-sgd", "rr", "duchi", "piecewise", "dpo"] | None = "privdpo",
    delta: float | None = None,
    sft: bool | None = False,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    revision: str | None = None,
    chat_template: str | PathLike[str] | None = None,
    objective: Literal["dpo", "ipo", "simpo", "orpo", "kto", "sft"] | None = None,
    loss: Literal["unbiased", "likelihood"] | None = None,
    denoise: bool | None = None,
    clip_norm: float | None = None,
    clipping: Literal["auto", "opacus"] | None = None,
    lora: bool | None = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = [],
    peft_config: dict[str, Any] | str | PathLike[str] | PeftConfig | None = None,
    quantize: Literal["nf4"] | None = None,
    related_batches: bool | None = False,
    workers: int | None = None,
    learning_rate: float | None = None,
    beta: float | None = None,
    max_length: int | None = None,
    seed: int | None = 0,
    validation_pairs: int | None = None,
    precision: Literal["bf16", "fp32"] | None = None,
    row_tokens: int | None = None,
    activation_checkpointing: bool | None = None,
    encoder: str | PathLike[str] | None = None,
    prior: str | PathLike[str] | None = None,
    editions: int | None = None,
    rounds: int | None = None,
    prompts: str | PathLike[str] | None = None,
    allow_shared_prompts: bool | None = False,
    kl: float | None = None,
    round_prompts: int | None = None,
    candidates: int | None = None,
    max_new_tokens: int | None = None,
    engine: Literal["vllm", "transformers"] | None = None,
    checkpoint_every: int | None = None,
    report_to: str | Sequence[str] | None = [],
    resume: bool | None = False,
    processing_class: Any = None,
    callbacks: Sequence[Any] | None = None,
) -> AlignResult:
    """Train a model on preferences, privately.

    Leaves a model, a receipt and a report in `out`. Private data is charged, unless its votes were released
    before. `ok` is false if the model is damaged, or could learn nothing. `model` may also be a transformers or
    peft model in memory, which is left as it is.

    Args:
        data: private data (files, folders, globs or URIs), or a release
        out: a new or empty folder for the output, or an s3:// URI
        model: the model to train: a hub name, a model's folder or a run's folder
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
            says who voted)
        repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
            once, unless that would leave many out)
        epsilon: the privacy budget ε, which private data needs; smaller is more private (default: a release's
            own)
        account: the ledger account to charge (default: the one that knows this data, or a new one)
        fresh_coins: pay again for rows that were released before, with new noise (default: off)
        method: the privacy method: privdpo and central protect votes, and dp-sgd the text too. The others are
            baselines to compare with, and dpo is not private (default: privdpo, or central if each person is
            protected and that keeps more)
        delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
        sft: fine-tune on the responses first, within the same budget (default: off)
        epochs: passes over the data, all for one ε (default: 1; dp-sgd: 3)
        max_steps: the most steps in each stage; with --epochs, the fewer wins (default: no limit)
        batch_size: pairs in a step, over all workers (default: chosen by the data's size)
        revision: the hub model's branch, tag or commit (default: main)
        chat_template: a Jinja file that lays out conversations (default: the model's own chat template)
        objective: the loss that training minimizes; sft fine-tunes on conversations with no votes, by dp-sgd
            (default: dpo for pairs, kto for thumbs)
        loss: correct for flips this way, with no teacher (default: likelihood, under --no-denoise; kto and
            orpo: unbiased)
        denoise: let a teacher that is fitted to the released votes label each pair, and keep the best
            checkpoint; this is free (default: on for PrivDPO on pairs, unless --loss is given)
        clip_norm: the norm to which DP-SGD clips each pair's gradient (default: 0.1)
        clipping: how DP-SGD finds each pair's gradient: opacus takes linear layers' and embeddings' from
            Opacus, as a slower second opinion (default: auto)
        lora: train a LoRA adapter, not every weight (default: off)
        lora_rank: the rank of the LoRA adapter; implies --lora (default: 16)
        lora_alpha: LoRA's α: the adapter's output is scaled by α over its rank; implies --lora (default: twice
            the rank)
        lora_targets: the layers that LoRA adapts, as in q_proj,v_proj; implies --lora (default: every linear
            layer inside the language model, but not its routers or fused experts)
        peft_config: LoRA as peft describes it: an adapter_config.json, or in Python a LoraConfig; implies
            --lora (default: the --lora flags decide)
        quantize: hold the frozen weights in 4 bits while training, as QLoRA does; implies --lora (default: they
            stay in --precision)
        related_batches: batch pairs that start alike together, so that their common tokens run once; quicker
            where the data repeats itself, but each step sees less variety (default: off)
        workers: how many FSDP workers train the model (default: one for each GPU, or else 1)
        learning_rate: the peak learning rate (default: chosen by the model and the votes)
        beta: the objective's β; in DPO, a larger one keeps the model closer to its reference (default: 0.1; dpo
            with --rounds: 0.5; simpo: 2; orpo: 1)
        max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)
        seed: fixes shuffling and initialization, never privacy noise (default: 0)
        validation_pairs: how many pairs are held out for validation (default: a tenth of those trained on, up
            to 1000)
        precision: the number format that training computes in (default: bf16 on GPUs, fp32 on CPUs)
        row_tokens: tokens in one forward pass; fewer take less memory, and gradients add up over passes
            (default: chosen by the device)
        activation_checkpointing: recompute activations to save memory (default: if they would not fit a GPU)
        encoder: the public sentence encoder or language model that a private reward reads (default:
            PRIVRAY_ENCODER, or else intfloat/e5-small-v2)
        prior: a public reward model or classifier for the private reward to start from (default: none)
        editions: under central, pay once for this many editions, which --extend and `forget` use (default: 1)
        rounds: train for this many rounds on the model's own answers, as the private reward ranks them; this is
            free (default: train on the data's pairs)
        prompts: with --rounds, a file of public prompts (default: the data's own, if they are published)
        allow_shared_prompts: accept --prompts that the private data has too, because they were public to begin
            with (default: off)
        kl: with --rounds, how far to move the model, in nats an answer (default: 8)
        round_prompts: how many prompts are answered in each round (default: 512)
        candidates: with --rounds, how many answers the reward chooses among for each prompt (default: 4)
        max_new_tokens: the longest response to generate, in tokens (default: 256)
        engine: the library that writes responses (default: vllm if it is installed, or else transformers)
        checkpoint_every: steps between checkpoints (default: one every 10 minutes)
        report_to: send the public metrics to tensorboard[=DIR], mlflow[=URI] or wandb (default: only to
            metrics.jsonl)
        resume: go on with the run in --out, at no new cost (default: off)
        processing_class: the tokenizer of a `model` that is in memory (default: the one that is stored where
            the model came from)
        callbacks: transformers' TrainerCallbacks, or functions of one step's metrics. They hear only what the
            method may publish, under dp-sgd only once training has ended, and cannot steer the run (default:
            none)

    Returns:
        What `privray align --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
            ok, problems, model, report, steps, validation, verdict, rounds.

    Raises:
        InputError: an option or a file cannot be used as given.
        BudgetError: the ledger refused the charge.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def fit_reward(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    out: str | PathLike[str],
    model: str | PathLike[str] | LoadedModel,
    ledger: str | PathLike[str] | None = None,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    protect: Literal["person", "row"] | None = None,
    repeats: Literal["once", "separate"] | None = None,
    epsilon: float | None = None,
    account: str | None = None,
    fresh_coins: bool | None = False,
    method: Literal["privdpo", "central", "dp-sgd", "rr", "duchi", "piecewise", "dpo"] | None = "privdpo",
    delta: float | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    revision: str | None = None,
    chat_template: str | PathLike[str] | None = None,
    objective: Literal["bradley-terry", "logistic"] | None = None,
    loss: Literal["unbiased", "likelihood"] | None = None,
    denoise: bool | None = None,
    clip_norm: float | None = None,
    clipping: Literal["auto", "opacus"] | None = None,
    lora: bool | None = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = [],
    peft_config: dict[str, Any] | str | PathLike[str] | PeftConfig | None = None,
    quantize: Literal["nf4"] | None = None,
    related_batches: bool | None = False,
    workers: int | None = None,
    learning_rate: float | None = None,
    max_length: int | None = None,
    seed: int | None = 0,
    validation_pairs: int | None = None,
    precision: Literal["bf16", "fp32"] | None = None,
    row_tokens: int | None = None,
    activation_checkpointing: bool | None = None,
    encoder: str | PathLike[str] | None = None,
    prior: str | PathLike[str] | None = None,
    editions: int | None = None,
    checkpoint_every: int | None = None,
    report_to: str | Sequence[str] | None = [],
    resume: bool | None = False,
    processing_class: Any = None,
    callbacks: Sequence[Any] | None = None,
) -> AlignResult:
    """Train a reward model on preferences, privately.

    As `align`, but `out` gets a sequence classifier with one label: a `judge`, a scorer for `synth`, and a
    reward for online RL through `privray.rewards`.

    Args:
        data: private data (files, folders, globs or URIs), or a release
        out: a new or empty folder for the output, or an s3:// URI
        model: the language model that gets a reward head: a hub name, a model's folder or a run's folder
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
            says who voted)
        repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
            once, unless that would leave many out)
        epsilon: the privacy budget ε, which private data needs; smaller is more private (default: a release's
            own)
        account: the ledger account to charge (default: the one that knows this data, or a new one)
        fresh_coins: pay again for rows that were released before, with new noise (default: off)
        method: the privacy method: privdpo and central protect votes, and dp-sgd the text too. The others are
            baselines to compare with, and dpo is not private (default: privdpo, or central if each person is
            protected and that keeps more)
        delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
        epochs: passes over the data, all for one ε (default: 1; dp-sgd: 3)
        max_steps: the most steps in each stage; with --epochs, the fewer wins (default: no limit)
        batch_size: pairs in a step, over all workers (default: chosen by the data's size)
        revision: the hub model's branch, tag or commit (default: main)
        chat_template: a Jinja file that lays out conversations (default: the model's own chat template)
        objective: the loss that training minimizes (default: bradley-terry for pairs, logistic for thumbs)
        loss: correct for flips this way, with no teacher (default: likelihood, under --no-denoise; kto and
            orpo: unbiased)
        denoise: let a teacher that is fitted to the released votes label each pair, and keep the best
            checkpoint; this is free (default: on for PrivDPO on pairs, unless --loss is given)
        clip_norm: the norm to which DP-SGD clips each pair's gradient (default: 0.1)
        clipping: how DP-SGD finds each pair's gradient: opacus takes linear layers' and embeddings' from
            Opacus, as a slower second opinion (default: auto)
        lora: train a LoRA adapter, not every weight (default: off)
        lora_rank: the rank of the LoRA adapter; implies --lora (default: 16)
        lora_alpha: LoRA's α: the adapter's output is scaled by α over its rank; implies --lora (default: twice
            the rank)
        lora_targets: the layers that LoRA adapts, as in q_proj,v_proj; implies --lora (default: every linear
            layer inside the language model, but not its routers or fused experts)
        peft_config: LoRA as peft describes it: an adapter_config.json, or in Python a LoraConfig; implies
            --lora (default: the --lora flags decide)
        quantize: hold the frozen weights in 4 bits while training, as QLoRA does; implies --lora (default: they
            stay in --precision)
        related_batches: batch pairs that start alike together, so that their common tokens run once; quicker
            where the data repeats itself, but each step sees less variety (default: off)
        workers: how many FSDP workers train the model (default: one for each GPU, or else 1)
        learning_rate: the peak learning rate (default: chosen by the model and the votes)
        max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)
        seed: fixes shuffling and initialization, never privacy noise (default: 0)
        validation_pairs: how many pairs are held out for validation (default: a tenth of those trained on, up
            to 1000)
        precision: the number format that training computes in (default: bf16 on GPUs, fp32 on CPUs)
        row_tokens: tokens in one forward pass; fewer take less memory, and gradients add up over passes
            (default: chosen by the device)
        activation_checkpointing: recompute activations to save memory (default: if they would not fit a GPU)
        encoder: the public sentence encoder or language model that a private reward reads (default:
            PRIVRAY_ENCODER, or else intfloat/e5-small-v2)
        prior: a public reward model or classifier for the private reward to start from (default: none)
        editions: under central, pay once for this many editions, which --extend and `forget` use (default: 1)
        checkpoint_every: steps between checkpoints (default: one every 10 minutes)
        report_to: send the public metrics to tensorboard[=DIR], mlflow[=URI] or wandb (default: only to
            metrics.jsonl)
        resume: go on with the run in --out, at no new cost (default: off)
        processing_class: the tokenizer of a `model` that is in memory (default: the one that is stored where
            the model came from)
        callbacks: transformers' TrainerCallbacks, or functions of one step's metrics. They hear only what the
            method may publish, under dp-sgd only once training has ended, and cannot steer the run (default:
            none)

    Returns:
        What `privray fit-reward --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
            ok, problems, model, report, steps, validation, verdict, rounds.

    Raises:
        InputError: an option or a file cannot be used as given.
        BudgetError: the ledger refused the charge.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def export(
    run: str | PathLike[str],
    *,
    out: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
    precision: Literal["bf16", "fp32"] | None = None,
) -> ExportResult:
    """Merge a run's adapter into a plain model, with a receipt and a model card.

    Nothing is charged, and repeating the call changes nothing. `model` is the folder to serve or upload.
    `kept_in_bf16` is the share of the adapter's change that is left when those weights are loaded in bf16.

    Args:
        run: a finished run, or its model's folder
        out: a new or empty folder, or an s3:// URI; the model goes in its model/
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        precision: the weights' number format: bf16 keeps what was learnt when a GPU server loads it, and fp32
            gives the run's exact logits, but only while it is loaded in fp32 (default: bf16)

    Returns:
        What `privray export --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
            model, parent, kept_in_bf16.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def seal(
    model: str | PathLike[str],
    *,
    from_: str | PathLike[str],
    out: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
    base: str | PathLike[str] | None = None,
    by: str | None = None,
) -> SealResult:
    """Give a receipt to a model that was trained elsewhere on a release.

    Nothing is charged. PrivRay did not see the training, so the receipt names whose word it rests on.

    Args:
        model: the folder of a model or an adapter that another trainer saved
        from_: the release, synthetic set or reward run that it was trained on
        out: a new or empty folder, or an s3:// URI; the model is copied to its model/
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        base: the model that training began from (default: an adapter's own base, or else not named)
        by: who vouches that training saw no other private data (default: your login name)

    Returns:
        What `privray seal --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account, charge_id,
            charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs, model,
            parent.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def synth(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    out: str | PathLike[str],
    prompts: str | PathLike[str],
    generator: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    protect: Literal["person", "row"] | None = None,
    repeats: Literal["once", "separate"] | None = None,
    epsilon: float | None = None,
    account: str | None = None,
    fresh_coins: bool | None = False,
    allow_shared_prompts: bool | None = False,
    revision: str | None = None,
    generator_model: str | None = None,
    delta: float | None = None,
    encoder: str | PathLike[str] | None = None,
    prior: str | PathLike[str] | None = None,
    recipe: Literal["default", "paper"] | None = None,
    clusters: int | None = None,
    candidates: int | None = 5,
    max_prompts: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = 0.9,
    gap_quantile: float | None = 0.1,
    random_reward: bool | None = None,
    drop_cut_off: bool | None = False,
    engine: Literal["vllm", "transformers"] | None = None,
    min_actors: int | None = 1,
    max_actors: int | None = None,
    tensor_parallel: int | None = 1,
    seed: int | None = 0,
    resume: bool | None = False,
) -> SynthResult:
    """Make private synthetic pairs, to share and train on for free.

    Private data is charged `epsilon`. Pairs from a folder that `synth` or `fit-reward` wrote are free.

    Args:
        data: private data (files, folders, globs or URIs), or a folder that `synth` or `fit-reward` wrote
        out: a new or empty folder for the output, or an s3:// URI
        prompts: a file of public prompts, which are published verbatim
        generator: the model that writes responses: a hub name, a model's or a run's folder, or an
            OpenAI-compatible URL
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes kept from each person (default: all)
        protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
            says who voted)
        repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
            once, unless that would leave many out)
        epsilon: the privacy budget ε, which private data needs; smaller is more private (default: a release's
            own)
        account: the ledger account to charge (default: the one that knows this data, or a new one)
        fresh_coins: pay again for rows that were released before, with new noise (default: off)
        allow_shared_prompts: accept --prompts that the private data has too, because they were public to begin
            with (default: off)
        revision: the hub generator's branch, tag or commit (default: main)
        generator_model: which model to ask at the generator's URL (default: its only one)
        delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
        encoder: the public sentence encoder or language model that a private reward reads (default:
            PRIVRAY_ENCODER, or else intfloat/e5-small-v2)
        prior: a public reward model or classifier for the private reward to start from (default: none)
        recipe: how the rewards are fitted; paper is DPPrefSyn as published (default: default, PrivRay's own
            recipe)
        clusters: how many reward clusters DPPrefSyn fits (default: 5 for people or --recipe paper, or else 1)
        candidates: how many responses to generate for each prompt; the best and the worst make its pair
            (default: 5)
        max_prompts: use only this many prompts, from the top (default: all)
        max_new_tokens: the longest response to generate, in tokens (default: 256)
        temperature: the temperature at which responses are sampled (default: 0.9)
        gap_quantile: drop this share of the pairs: those whose two rewards are closest (default: 0.1)
        random_reward: as a control, rank by a random reward and not the release's (default: off)
        drop_cut_off: never use a response that --max-new-tokens cut off (default: off)
        engine: the library that writes responses (default: vllm if it is installed, or else transformers)
        min_actors: how many copies of the generator always run (default: 1)
        max_actors: the most copies of the generator that run when prompts wait (default: all that can fit)
        tensor_parallel: how many GPUs each vLLM generator is split over (default: 1)
        seed: the seed for sampling responses; privacy noise is never seeded (default: 0)
        resume: accept an --out that is already finished; an unfinished one resumes without this (default: off)

    Returns:
        What `privray synth --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
            ok, problems, report, generator, engine, prompts, dropped, pairs_with_cut_off, candidates,
            max_new_tokens, temperature, gap_quantile, seed.

    Raises:
        InputError: an option or a file cannot be used as given.
        BudgetError: the ledger refused the charge.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def evaluate(
    run: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    judge: str | PathLike[str] | None = None,
    judge_model: str | None = None,
    against: str | PathLike[str] | None = None,
    judged_prompts: int | None = 200,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    max_pairs: int | None = None,
    group_column: str | PathLike[str] | None = None,
    samples: int | None = 3,
    served_model: str | None = None,
    best_of: int | None = None,
    reward: str | PathLike[str] | None = None,
    prompts: str | PathLike[str] | None = None,
    allow_shared_prompts: bool | None = False,
) -> EvaluateResult:
    """Compare runs on held-out pairs: agreement, drift and win rate.

    `compared` sets the runs, their base and "the longer wins" side by side, and `differences` has paired
    intervals. The other keys are the first run's; a reward model has no drift. `conclusion` says in one
    sentence what they show. With no `judge`, one is fitted to the held-out votes. Ties are left out. Figures
    from true votes are not private and are not charged: they go to the owner's folder only.

    Args:
        run: the models to measure: run folders, a run's reference/ folder, or the URL of `privray serve`
        data: held-out pairs or thumbs, or a release of them
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        judge: measure a win rate, judged by this reward model or its run, `synth` folder, or OpenAI-compatible
            URL (default: `evaluate` fits one to the held-out votes, unless this is `none`)
        judge_model: which model to ask at the judge's URL (default: its only one)
        against: the win rate's opponent: a model, or `chosen` for the data's winners (default: the model that
            training started from)
        judged_prompts: how many held-out prompts the judge sees answers to (default: 200)
        max_new_tokens: the longest response to generate, in tokens (default: 256)
        temperature: the temperature at which the judged responses are sampled (default: 1)
        max_pairs: score a random sample of this many pairs (default: all)
        group_column: also give results for each value of this column (default: no groups)
        samples: how many example answers from each model and its base go in the private report (default: 3)
        served_model: which model to ask when RUN is a URL (default: its only one)
        best_of: also judge the best of this many answers, from each model and its base (default: off)
        reward: the central release, reward run or `synth` folder that picks for --best-of (default: none)
        prompts: public prompts, for a page of answers before and after that can be shared (default: no page)
        allow_shared_prompts: accept --prompts that the private data has too (default: off)

    Returns:
        What `privray evaluate --json` prints, as a dictionary: saved, report, run, votes,
            pairs_in_training_data. Where they apply, also: against, characters, characters_interval,
            chosen_log_ratio, chosen_log_ratio_interval, compared, conclusion, conversations, differences,
            drift, drift_interval, groups, judge, kl, kl_interval, longer_answer_won, loss, loss_change,
            loss_change_interval, loss_interval, no_evidence_because, opponent_characters,
            opponent_characters_interval, pairs, prompts, prompts_without_verdict, rejected_log_ratio,
            rejected_log_ratio_interval, reward_accuracy, reward_accuracy_interval, reward_auc,
            reward_auc_interval, reward_margin, reward_margin_interval, same_verdict_in_both_orders,
            shareable_page, thumbs, win_rate, win_rate_at_equal_kl, win_rate_at_equal_kl_interval,
            win_rate_at_equal_length, win_rate_at_equal_length_interval, win_rate_interval, worst_group.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def sweep(
    data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
    *,
    out: str | PathLike[str],
    model: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
    columns: str | dict[str, Any] | None = None,
    vote_values: str | dict[str, Any] | None = None,
    good_from: float | None = None,
    ties: Literal["coin", "drop"] | None = "coin",
    drop_quoting_rows: bool | None = None,
    id_column: str | None = None,
    annotator_column: str | None = None,
    max_per_annotator: int | None = None,
    protect: Literal["person", "row"] | None = None,
    repeats: Literal["once", "separate"] | None = None,
    epsilon: float | None = None,
    account: str | None = None,
    fresh_coins: bool | None = False,
    method: Literal["privdpo", "central", "dp-sgd", "rr", "duchi", "piecewise", "dpo"] | None = "privdpo",
    delta: float | None = None,
    sft: bool | None = False,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    revision: str | None = None,
    chat_template: str | PathLike[str] | None = None,
    objective: Literal["dpo", "ipo", "simpo", "orpo", "kto", "sft"] | None = None,
    loss: Literal["unbiased", "likelihood"] | None = None,
    denoise: bool | None = None,
    clip_norm: float | None = None,
    clipping: Literal["auto", "opacus"] | None = None,
    lora: bool | None = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Sequence[str] | None = [],
    peft_config: dict[str, Any] | str | PathLike[str] | PeftConfig | None = None,
    quantize: Literal["nf4"] | None = None,
    related_batches: bool | None = False,
    workers: int | None = None,
    learning_rate: float | None = None,
    beta: float | None = None,
    max_length: int | None = None,
    seed: int | None = 0,
    validation_pairs: int | None = None,
    precision: Literal["bf16", "fp32"] | None = None,
    row_tokens: int | None = None,
    activation_checkpointing: bool | None = None,
    encoder: str | PathLike[str] | None = None,
    prior: str | PathLike[str] | None = None,
    prompts: str | PathLike[str] | None = None,
    allow_shared_prompts: bool | None = False,
    candidates: int | None = None,
    max_new_tokens: int | None = None,
    checkpoint_every: int | None = None,
    report_to: str | Sequence[str] | None = [],
    resume: bool | None = False,
    recipe: Literal["default", "paper"] | None = None,
    clusters: int | None = None,
    judge: str | PathLike[str] | None = None,
    judge_model: str | None = None,
    against: str | PathLike[str] | None = None,
    judged_prompts: int | None = 200,
    temperature: float | None = None,
    methods: Literal["privdpo", "central", "dp-sgd", "dpprefsyn", "rr", "duchi", "piecewise", "dpo", "random-reward"]
    | Sequence[Literal["privdpo", "central", "dp-sgd", "dpprefsyn", "rr", "duchi", "piecewise", "dpo", "random-reward"]]
    | str
    | None = [],
    epsilons: float | Sequence[float] | str | None = [],
    losses: Literal["unbiased", "likelihood"] | Sequence[Literal["unbiased", "likelihood"]] | str | None = [],
    learning_rates: float | Sequence[float] | str | None = [],
    betas: float | Sequence[float] | str | None = [],
    seeds: int | Sequence[int] | str | None = [],
    generator: str | PathLike[str] | None = None,
    max_prompts: int | None = None,
    held_out: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset | None = None,
    max_pairs: int | None = 2000,
    parallel: int | None = None,
    dry_run: bool | None = False,
) -> SweepResult:
    """Train over methods, ε and settings, and draw what privacy costs.

    Trains every combination into `out`. Repeating the call goes on from where it stopped, at no new cost.

    Args:
        data: private data (files, folders, globs or URIs), or a release
        out: a new or empty folder for the output, or an s3:// URI
        model: the model to train: a hub name, a model's folder or a run's folder
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
        vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
            only words such as a, b and tie are read)
        good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
        ties: settle each tie by a fair coin, or leave ties out (default: coin)
        drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
            released or paid for, and their text is not protected)
        id_column: the column of row ids, which are never published, or none (default: one with a name such as
            id)
        annotator_column: the column that says who voted, or none (default: one with a name such as worker or
            user_id)
        max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
        protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
            says who voted)
        repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
            once, unless that would leave many out)
        epsilon: the privacy budget ε, which private data needs; smaller is more private (default: a release's
            own)
        account: the ledger account to charge (default: the one that knows this data, or a new one)
        fresh_coins: pay for a new release for each seed, even of rows that were released before, so that the
            intervals cover the privacy noise too (default: off)
        method: the privacy method: privdpo and central protect votes, and dp-sgd the text too. The others are
            baselines to compare with, and dpo is not private (default: privdpo, or central if each person is
            protected and that keeps more)
        delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
        sft: fine-tune on the responses first, within the same budget (default: off)
        epochs: passes over the data, all for one ε (default: 1; dp-sgd: 3)
        max_steps: the most steps in each stage; with --epochs, the fewer wins (default: no limit)
        batch_size: pairs in a step, over all workers (default: chosen by the data's size)
        revision: the hub model's branch, tag or commit (default: main)
        chat_template: a Jinja file that lays out conversations (default: the model's own chat template)
        objective: the loss that training minimizes; sft fine-tunes on conversations with no votes, by dp-sgd
            (default: dpo for pairs, kto for thumbs)
        loss: correct for flips this way, with no teacher (default: likelihood, under --no-denoise; kto and
            orpo: unbiased)
        denoise: let a teacher that is fitted to the released votes label each pair, and keep the best
            checkpoint; this is free (default: on for PrivDPO on pairs, unless --loss is given)
        clip_norm: the norm to which DP-SGD clips each pair's gradient (default: 0.1)
        clipping: how DP-SGD finds each pair's gradient: opacus takes linear layers' and embeddings' from
            Opacus, as a slower second opinion (default: auto)
        lora: train a LoRA adapter, not every weight (default: off)
        lora_rank: the rank of the LoRA adapter; implies --lora (default: 16)
        lora_alpha: LoRA's α: the adapter's output is scaled by α over its rank; implies --lora (default: twice
            the rank)
        lora_targets: the layers that LoRA adapts, as in q_proj,v_proj; implies --lora (default: every linear
            layer inside the language model, but not its routers or fused experts)
        peft_config: LoRA as peft describes it: an adapter_config.json, or in Python a LoraConfig; implies
            --lora (default: the --lora flags decide)
        quantize: hold the frozen weights in 4 bits while training, as QLoRA does; implies --lora (default: they
            stay in --precision)
        related_batches: batch pairs that start alike together, so that their common tokens run once; quicker
            where the data repeats itself, but each step sees less variety (default: off)
        workers: how many GPUs, or CPU workers, each run is sharded over (default: 1)
        learning_rate: the peak learning rate (default: chosen by the model and the votes)
        beta: the objective's β; in DPO, a larger one keeps the model closer to its reference (default: 0.1; dpo
            with --rounds: 0.5; simpo: 2; orpo: 1)
        max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)
        seed: fixes shuffling and initialization, never privacy noise (default: 0)
        validation_pairs: how many pairs are held out for validation (default: a tenth of those trained on, up
            to 1000)
        precision: the number format that training computes in (default: bf16 on GPUs, fp32 on CPUs)
        row_tokens: tokens in one forward pass; fewer take less memory, and gradients add up over passes
            (default: chosen by the device)
        activation_checkpointing: recompute activations to save memory (default: if they would not fit a GPU)
        encoder: the public sentence encoder or language model that a private reward reads (default:
            PRIVRAY_ENCODER, or else intfloat/e5-small-v2)
        prior: a public reward model or classifier for the private reward to start from (default: none)
        prompts: a file of public prompts (default: none, but DPPrefSyn needs one)
        allow_shared_prompts: accept --prompts that the private data has too, because they were public to begin
            with (default: off)
        candidates: responses that DPPrefSyn generates for each prompt (default: 5)
        max_new_tokens: the longest response to generate, in tokens (default: 256)
        checkpoint_every: steps between checkpoints (default: one every 10 minutes)
        report_to: send the public metrics to tensorboard[=DIR], mlflow[=URI] or wandb (default: only to
            metrics.jsonl)
        resume: go on with the run in --out, at no new cost (default: off)
        recipe: how DPPrefSyn fits its rewards; paper is as published (default: default, PrivRay's own recipe)
        clusters: how many reward clusters DPPrefSyn fits (default: 5 for people or --recipe paper, or else 1)
        judge: measure a win rate, judged by this reward model or its run, `synth` folder, or OpenAI-compatible
            URL (default: `evaluate` fits one to the held-out votes, unless this is `none`)
        judge_model: which model to ask at the judge's URL (default: its only one)
        against: the win rate's opponent: a model, or `chosen` for the data's winners (default: the model that
            training started from)
        judged_prompts: how many held-out prompts the judge sees answers to (default: 200)
        temperature: the temperature at which the judged responses are sampled (default: 1)
        methods: the methods to try: any of align's, dpprefsyn, and random-reward, its control (default:
            --method)
        epsilons: the values of ε to try, as in 0.5,1,2 (default: --epsilon)
        losses: PrivDPO's corrections for flips to try (default: --loss)
        learning_rates: the learning rates to try, as in 1e-5,3e-5 (default: --learning-rate)
        betas: the values of β to try, as in 0.1,0.5 (default: --beta)
        seeds: the seeds to repeat each run with, as in 0,1,2 (default: --seed)
        generator: the model that writes DPPrefSyn's responses (default: --model)
        max_prompts: give DPPrefSyn only this many prompts, from the top (default: all)
        held_out: measure each run on these true votes, in a private report (default: only on released votes)
        max_pairs: with --held-out, the most held-out pairs, and training pairs, to measure each run on
            (default: 2000)
        parallel: how many runs train at once (default: all that fit)
        dry_run: show the runs and their cost, and spend nothing (default: off)

    Returns:
        What `privray sweep --json` prints, as a dictionary: out, totals, still_to_pay, runs. Where they apply,
            also: against, best, curve, dry_run, judge, measured, no_evidence_because, ok, owner_report,
            problems, report, saved, sweeps_left.

    Raises:
        InputError: an option or a file cannot be used as given.
        BudgetError: the ledger refused the charge.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def bias(
    models: str | PathLike[str] | Sequence[str | PathLike[str]],
    *,
    benchmark: str | Sequence[str],
    max_items: int | None = None,
    classifier: str | PathLike[str] | None = "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
) -> BiasResult:
    """Compare models on benchmarks of social bias.

    Gives each benchmark's figures for each model, and their change from the first model's.

    Args:
        models: the runs, sweeps or models to compare; the first run's base model is added in front
        benchmark: a benchmark and its file, as NAME=FILE, where NAME is crows, stereoset, bold, adult or bbq
        max_items: take a random sample of this many items from each benchmark (default: all)
        classifier: the model that scores BOLD's completions; it needs a label `negative` or `toxic` (default:
            distilbert/distilbert-base-uncased-finetuned-sst-2-english)

    Returns:
        What `privray bias --json` prints, as a dictionary: saved, report, models, benchmarks.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def verify(
    folder: str | PathLike[str],
    *,
    ledger: str | PathLike[str] | None = None,
    public_key: str | PathLike[str] | None = None,
) -> VerifyResult:
    """Check a receipt's ε, files and charge.

    `ok` is true when `problems` is empty. `charge_checked` says whether the ledger vouched as well, and
    `signature_checked` whether the receipt is as it was signed, by `public_key` or else by the ledger at hand.

    Args:
        folder: the folder to check: a release, a run, or a run's model
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        public_key: require a signature by this public key, given as text or as a file (default: the key of
            --ledger)

    Returns:
        What `privray verify --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
            charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, ok,
            problems, warnings, created, files_checked, charge_checked, charge_unchecked_because,
            signature_checked, runs_left.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def sign_off(
    folder: str | PathLike[str],
    *,
    out: str | PathLike[str],
    ledger: str | PathLike[str] | None = None,
    public_key: str | PathLike[str] | None = None,
) -> SignOffResult:
    """Write one page for a privacy officer to sign.

    It verifies the folder first. If `ok` is false, the page says not to sign. `best_guess` is how often someone
    who had even odds can be right, given the `total` of all that was paid for on its data. Both are None if
    that is not private.

    Args:
        folder: any folder with a receipt: a release, a run, a model or synthetic pairs
        out: a new .html file for the page
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        public_key: require a signature by this public key, given as text or as a file (default: the key of
            --ledger)

    Returns:
        What `privray sign-off --json` prints, as a dictionary: out, ok, problems, warnings, total, best_guess.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def serve(
    runs: str | PathLike[str] | Sequence[str | PathLike[str]] | None = [],
    *,
    ledger: str | PathLike[str] | None = None,
    port: int | None = 8000,
    host: str | PathLike[str] | None = "127.0.0.1",
    address: str | PathLike[str] | None = None,
    remove: str | Sequence[str] | None = [],
    no_budget: bool | None = False,
    budget_replicas: int | None = 1,
    allow_non_private: bool | None = False,
    public_key: str | PathLike[str] | None = None,
    engine: Literal["vllm", "transformers"] | None = None,
    min_replicas: int | None = 1,
    max_replicas: int | None = None,
    gpus_per_replica: float | None = None,
    threads: int | None = None,
    max_context: int | None = 4096,
    max_concurrent: int | None = None,
    max_queued: int | None = 128,
) -> ServeResult:
    """Serve models, the budget service and its dashboard.

    Returns once the routes answer. Without `address`, they go on answering for as long as this process lives.
    Models that are being served already stay, unless one of `runs` has the same name, or `remove` names them.

    Args:
        runs: runs or models to serve, each as RUN or NAME=RUN (default: only the budget service)
        ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
            or else a file in PRIVRAY_HOME)
        port: the port of the models, the budget service and the dashboard (default: 8000)
        host: the address to listen on (default: 127.0.0.1)
        address: deploy to this cluster, and return: its Jobs API, or HOST:6379 (default: RAY_ADDRESS, or else
            this process)
        remove: stop serving the model of this name (default: remove none)
        no_budget: serve the models without the budget service (default: off)
        budget_replicas: how many copies of the budget service run (default: 1)
        allow_non_private: serve models that are not private, or have no receipt (default: off)
        public_key: serve only models signed by the ledger with this public key (default: check with --ledger)
        engine: the library that writes responses (default: vllm if it is installed, or else transformers)
        min_replicas: how many copies of each model always run; 0 starts one at the first request (default: 1)
        max_replicas: the most replicas of each model under load (default: one for each GPU, or 1)
        gpus_per_replica: GPUs for each replica: a fraction, or several for vLLM's tensor parallelism (default:
            1)
        threads: threads for each CPU replica (default: this machine's share, or 1 on a cluster)
        max_context: the most tokens that a prompt and its response may have together (default: 4096)
        max_concurrent: how many requests one replica works on at once (default: 1024 for vLLM on a GPU, or else
            32)
        max_queued: how many requests may wait for a model before it answers HTTP 429 (default: 128)

    Returns:
        What `privray serve --json` prints, as a dictionary: url, models, budget, admin_token, in_this_process.
            Where they apply, also: command, job.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

def submit(
    spec: str | PathLike[str],
    *,
    set: str | Sequence[str] | None = [],
    address: str | PathLike[str] | None = None,
    detach: bool | None = False,
    check: bool | None = False,
    pass_env: str | Sequence[str] | None = [],
) -> dict[str, Any]:
    """Run a job spec, here or on a cluster.

    Gives the result of the spec's command, or a chain's results under `steps`. A finished step is not run or
    charged again.

    Args:
        spec: a job spec, such as one in jobs/ or a run's config.yaml
        set: override a variable, an option of every step that has it, or STEP.OPTION, as KEY=VALUE (default:
            the spec's own values)
        address: run it on the cluster with this Jobs API, as in http://127.0.0.1:8265 (default: RAY_ADDRESS if
            that is a URL, or else in this process)
        detach: return once the cluster has passed its checks (default: off)
        check: check that it can run, and do not run it (default: off)
        pass_env: send this environment variable along; whoever can list the jobs can read it (default: send no
            others)

    Returns:
        What `privray submit --json` prints, as a dictionary.

    Raises:
        InputError: an option or a file cannot be used as given.
        PrivRayError: anything else went wrong.
        OSError: the system refused, as when a disk is full.
    """

class audit:
    """Measure what still leaks; nothing is charged."""
    @staticmethod
    def instances(
        data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
        *,
        epsilon: float,
        model: str | PathLike[str],
        columns: str | dict[str, Any] | None = None,
        vote_values: str | dict[str, Any] | None = None,
        good_from: float | None = None,
        ties: Literal["coin", "drop"] | None = "coin",
        drop_quoting_rows: bool | None = None,
        id_column: str | None = None,
        delta: float | None = None,
        sft: bool | None = False,
        epochs: int | None = None,
        max_steps: int | None = None,
        batch_size: int | None = None,
        revision: str | None = None,
        chat_template: str | PathLike[str] | None = None,
        objective: Literal["dpo", "ipo", "simpo", "orpo", "kto"] | None = None,
        loss: Literal["unbiased", "likelihood"] | None = None,
        denoise: bool | None = None,
        clip_norm: float | None = None,
        clipping: Literal["auto", "opacus"] | None = None,
        lora: bool | None = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: str | Sequence[str] | None = [],
        peft_config: dict[str, Any] | str | PathLike[str] | PeftConfig | None = None,
        quantize: Literal["nf4"] | None = None,
        related_batches: bool | None = False,
        learning_rate: float | None = None,
        beta: float | None = None,
        max_length: int | None = None,
        seed: int | None = 0,
        validation_pairs: int | None = None,
        precision: Literal["bf16", "fp32"] | None = None,
        row_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        points: int | None = 8,
        ids: str | Sequence[str] | None = [],
        runs: int | None = 3,
        alpha: float | None = 8,
        parallel: int | None = None,
    ) -> InstanceAuditResult:
        """Estimate what single records leak under DP-SGD.

        Gives each followed record's Rényi divergence, beside the worst case. They are estimates, and no guarantee.

        Args:
            data: private preference data: files, folders, globs or URIs
            epsilon: the ε to audit; nothing is charged
            model: the model to train
            columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
            vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
                only words such as a, b and tie are read)
            good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
            ties: settle each tie by a fair coin, or leave ties out (default: coin)
            drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
                released or paid for, and their text is not protected)
            id_column: the column of row ids, which are never published, or none (default: one with a name such as
                id)
            delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
            sft: fine-tune on the responses first, within the same budget (default: off)
            epochs: passes over the data, all for one ε (default: 1; dp-sgd: 3)
            max_steps: the most steps in each stage; with --epochs, the fewer wins (default: no limit)
            batch_size: pairs in a step, over all workers (default: chosen by the data's size)
            revision: the hub model's branch, tag or commit (default: main)
            chat_template: a Jinja file that lays out conversations (default: the model's own chat template)
            objective: the preference loss that training minimizes (default: dpo for pairs, kto for thumbs)
            loss: correct for flips this way, with no teacher (default: likelihood, under --no-denoise; kto and
                orpo: unbiased)
            denoise: let a teacher that is fitted to the released votes label each pair, and keep the best
                checkpoint; this is free (default: on for PrivDPO on pairs, unless --loss is given)
            clip_norm: the norm to which DP-SGD clips each pair's gradient (default: 0.1)
            clipping: how DP-SGD finds each pair's gradient: opacus takes linear layers' and embeddings' from
                Opacus, as a slower second opinion (default: auto)
            lora: train a LoRA adapter, not every weight (default: off)
            lora_rank: the rank of the LoRA adapter; implies --lora (default: 16)
            lora_alpha: LoRA's α: the adapter's output is scaled by α over its rank; implies --lora (default: twice
                the rank)
            lora_targets: the layers that LoRA adapts, as in q_proj,v_proj; implies --lora (default: every linear
                layer inside the language model, but not its routers or fused experts)
            peft_config: LoRA as peft describes it: an adapter_config.json, or in Python a LoraConfig; implies
                --lora (default: the --lora flags decide)
            quantize: hold the frozen weights in 4 bits while training, as QLoRA does; implies --lora (default: they
                stay in --precision)
            related_batches: batch pairs that start alike together, so that their common tokens run once; quicker
                where the data repeats itself, but each step sees less variety (default: off)
            learning_rate: the peak learning rate (default: chosen by the model and the votes)
            beta: the objective's β; in DPO, a larger one keeps the model closer to its reference (default: 0.1; dpo
                with --rounds: 0.5; simpo: 2; orpo: 1)
            max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)
            seed: fixes shuffling and initialization, never privacy noise (default: 0)
            validation_pairs: how many pairs are held out for validation (default: a tenth of those trained on, up
                to 1000)
            precision: the number format that training computes in (default: bf16 on GPUs, fp32 on CPUs)
            row_tokens: tokens in one forward pass; fewer take less memory, and gradients add up over passes
                (default: chosen by the device)
            activation_checkpointing: recompute activations to save memory (default: if they would not fit a GPU)
            points: how many random records to follow (default: 8)
            ids: the records to follow, by their ids in --id-column (default: random ones)
            runs: how many runs train with the records, and as many without (default: 3)
            alpha: the order of the Rényi divergence (default: 8)
            parallel: how many runs train at once (default: all that fit)

        Returns:
            What `privray audit instances --json` prints, as a dictionary: unit, epsilon, delta, mechanism, saved,
                report, runs, noise_multiplier, sampling_rate, steps, clip_norm, alpha, worst_case,
                worst_case_by_step, records.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def membership(
        target: str | PathLike[str],
        *,
        columns: str | dict[str, Any] | None = None,
        vote_values: str | dict[str, Any] | None = None,
        good_from: float | None = None,
        ties: Literal["coin", "drop"] | None = "coin",
        drop_quoting_rows: bool | None = None,
        id_column: str | None = None,
        annotator_column: str | None = None,
        max_per_annotator: int | None = None,
        data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset | None = None,
        held_out: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset | None = None,
        max_pairs: int | None = 2000,
        encoder: str | PathLike[str] | None = None,
    ) -> MembershipAuditResult:
        """Try to tell training pairs from others.

        Gives each attack's AUC, where 0.5 is chance, and its true-positive rate at low false-positive rates.

        Args:
            target: the run or the synthetic set to audit
            columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
            vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
                only words such as a, b and tie are read)
            good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
            ties: settle each tie by a fair coin, or leave ties out (default: coin)
            drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
                released or paid for, and their text is not protected)
            id_column: the column of row ids, which are never published, or none (default: one with a name such as
                id)
            annotator_column: the column that says who voted, or none (default: one with a name such as worker or
                user_id)
            max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
            data: the target's private data (default: where it was read from)
            held_out: similar pairs that the target never saw (default: those it held out)
            max_pairs: how many training pairs, and how many unseen pairs, are scored (default: 2000)
            encoder: where a synthetic set's encoder is now, if it has moved (default: where it was)

        Returns:
            What `privray audit membership --json` prints, as a dictionary: unit, epsilon, delta, mechanism, saved,
                report, target, members, non_members, attacks.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def votes(
        target: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
        *,
        columns: str | dict[str, Any] | None = None,
        vote_values: str | dict[str, Any] | None = None,
        good_from: float | None = None,
        ties: Literal["coin", "drop"] | None = "coin",
        drop_quoting_rows: bool | None = None,
        id_column: str | None = None,
        annotator_column: str | None = None,
        max_per_annotator: int | None = None,
        protect: Literal["person", "row"] | None = None,
        repeats: Literal["once", "separate"] | None = None,
        method: Literal["privdpo", "central", "dp-sgd", "dpprefsyn", "rr", "duchi", "piecewise", "dpo"]
        | None = "privdpo",
        delta: float | None = None,
        sft: bool | None = False,
        epochs: int | None = None,
        max_steps: int | None = None,
        batch_size: int | None = None,
        revision: str | None = None,
        chat_template: str | PathLike[str] | None = None,
        objective: Literal["dpo", "ipo", "simpo", "orpo", "kto"] | None = None,
        loss: Literal["unbiased", "likelihood"] | None = None,
        denoise: bool | None = None,
        clip_norm: float | None = None,
        clipping: Literal["auto", "opacus"] | None = None,
        lora: bool | None = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: str | Sequence[str] | None = [],
        peft_config: dict[str, Any] | str | PathLike[str] | PeftConfig | None = None,
        quantize: Literal["nf4"] | None = None,
        related_batches: bool | None = False,
        workers: int | None = None,
        learning_rate: float | None = None,
        beta: float | None = None,
        max_length: int | None = None,
        seed: int | None = 0,
        validation_pairs: int | None = None,
        precision: Literal["bf16", "fp32"] | None = None,
        row_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        epsilon: float | None = None,
        encoder: str | PathLike[str] | None = None,
        prior: str | PathLike[str] | None = None,
        recipe: Literal["default", "paper"] | None = None,
        clusters: int | None = None,
        model: str | PathLike[str] | None = None,
        data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset | None = None,
        held_out: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset | None = None,
        max_pairs: int | None = 2000,
        canaries: int | None = None,
        editions: int | None = None,
        guesses: int | None = None,
        confidence: float | None = 0.95,
    ) -> VoteAuditResult:
        """Measure memorized votes, and bound ε from below.

        `ok` is false if the canaries disprove the claimed ε. Figures from true votes are not private and are not
        charged: they go to the owner's folder only.

        Args:
            target: a run to audit, or private data to try a mechanism on
            columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
            vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
                only words such as a, b and tie are read)
            good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
            ties: settle each tie by a fair coin, or leave ties out (default: coin)
            drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
                released or paid for, and their text is not protected)
            id_column: the column of row ids, which are never published, or none (default: one with a name such as
                id)
            annotator_column: the column that says who voted, or none (default: one with a name such as worker or
                user_id)
            max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
            protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
                says who voted)
            repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
                once, unless that would leave many out)
            method: the privacy method to try on private data (default: privdpo)
            delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
            sft: fine-tune on the responses first, within the same budget (default: off)
            epochs: passes over the data, all for one ε (default: 1; dp-sgd: 3)
            max_steps: the most steps in each stage; with --epochs, the fewer wins (default: no limit)
            batch_size: pairs in a step, over all workers (default: chosen by the data's size)
            revision: the hub model's branch, tag or commit (default: main)
            chat_template: a Jinja file that lays out conversations (default: the model's own chat template)
            objective: the preference loss that training minimizes (default: dpo for pairs, kto for thumbs)
            loss: correct for flips this way, with no teacher (default: likelihood, under --no-denoise; kto and
                orpo: unbiased)
            denoise: let a teacher that is fitted to the released votes label each pair, and keep the best
                checkpoint; this is free (default: on for PrivDPO on pairs, unless --loss is given)
            clip_norm: the norm to which DP-SGD clips each pair's gradient (default: 0.1)
            clipping: how DP-SGD finds each pair's gradient: opacus takes linear layers' and embeddings' from
                Opacus, as a slower second opinion (default: auto)
            lora: train a LoRA adapter, not every weight (default: off)
            lora_rank: the rank of the LoRA adapter; implies --lora (default: 16)
            lora_alpha: LoRA's α: the adapter's output is scaled by α over its rank; implies --lora (default: twice
                the rank)
            lora_targets: the layers that LoRA adapts, as in q_proj,v_proj; implies --lora (default: every linear
                layer inside the language model, but not its routers or fused experts)
            peft_config: LoRA as peft describes it: an adapter_config.json, or in Python a LoraConfig; implies
                --lora (default: the --lora flags decide)
            quantize: hold the frozen weights in 4 bits while training, as QLoRA does; implies --lora (default: they
                stay in --precision)
            related_batches: batch pairs that start alike together, so that their common tokens run once; quicker
                where the data repeats itself, but each step sees less variety (default: off)
            workers: how many FSDP workers train the model (default: one for each GPU, or else 1)
            learning_rate: the peak learning rate (default: chosen by the model and the votes)
            beta: the objective's β; in DPO, a larger one keeps the model closer to its reference (default: 0.1; dpo
                with --rounds: 0.5; simpo: 2; orpo: 1)
            max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)
            seed: fixes shuffling and initialization, never privacy noise (default: 0)
            validation_pairs: how many pairs are held out for validation (default: a tenth of those trained on, up
                to 1000)
            precision: the number format that training computes in (default: bf16 on GPUs, fp32 on CPUs)
            row_tokens: tokens in one forward pass; fewer take less memory, and gradients add up over passes
                (default: chosen by the device)
            activation_checkpointing: recompute activations to save memory (default: if they would not fit a GPU)
            epsilon: the ε to audit; nothing is charged (default: a run's own)
            encoder: the public sentence encoder or language model that a private reward reads (default:
                PRIVRAY_ENCODER, or else intfloat/e5-small-v2)
            prior: a public reward model or classifier for the private reward to start from (default: none)
            recipe: how DPPrefSyn fits its rewards; paper is as published (default: default, PrivRay's own recipe)
            clusters: how many reward clusters DPPrefSyn fits (default: 5 for people or --recipe paper, or else 1)
            model: the model to train (default: audit the release alone)
            data: a run's private data (default: where it was read from)
            held_out: pairs that training never saw (default: the audit holds some out)
            max_pairs: how many training pairs, and how many unseen pairs, are scored (default: 2000)
            canaries: how many canaries, which are pairs with random votes, to add (default: 20000; 500 with --model
                or central; none for a run)
            editions: under central, pay once for this many editions, which --extend and `forget` use (default: 1)
            guesses: how many canaries' votes to guess from a model, the surest first (default: half)
            confidence: the confidence level of the lower bound on ε (default: 0.95)

        Returns:
            What `privray audit votes --json` prints, as a dictionary: unit, epsilon, delta, mechanism, saved,
                report, ok, problems, target, claim_for_a_vote. Where they apply, also: attacks, confidence,
                memorization_advantage, memorization_advantage_interval, training_accuracy,
                training_accuracy_interval, training_pairs, unseen_accuracy, unseen_accuracy_interval, unseen_pairs.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

class federate:
    """Align one model on data that stays in its silos."""
    @staticmethod
    def coordinator(
        *,
        model: str | PathLike[str],
        silos: dict[str, Any] | str | Sequence[str],
        out: str | PathLike[str],
        ledger: str | PathLike[str] | None = None,
        revision: str | None = None,
        rounds: int | None = 10,
        local_steps: int | None = 5,
        threshold: int | None = None,
        patience: float | None = 600,
        lora_rank: int | None = 16,
        learning_rate: float | None = None,
        beta: float | None = 0.1,
        max_length: int | None = None,
        port: int | None = 8000,
        host: str | PathLike[str] | None = "127.0.0.1",
    ) -> CoordinatorResult:
        """Average the silos' adapters, and publish the model.

        Returns when the model is in `out`. The first call prints each silo's token; repeating it goes on with
        those.

        Args:
            model: the base model, which every silo must have too
            silos: the silos' names, with any public weights, as in north=2,south,east
            out: a new or empty folder for the output, or an s3:// URI
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)
            revision: the hub model's branch, tag or commit (default: main)
            rounds: how many times the silos' adapters are averaged (default: 10)
            local_steps: how many steps each silo trains for in a round (default: 5)
            threshold: the fewest silos whose updates may be added up (default: just over half)
            patience: how many seconds each phase of a round waits for slow silos (default: 600)
            lora_rank: the rank of the LoRA adapter (default: 16)
            learning_rate: the silos' peak learning rate (default: chosen by model and method)
            beta: DPO's β; a larger one keeps the model closer to its reference (default: 0.1)
            max_length: the most tokens of a prompt and one response (default: 1024, or the model's limit)
            port: the port that the silos connect to (default: 8000)
            host: the address to listen on (default: 127.0.0.1)

        Returns:
            What `privray federate coordinator --json` prints, as a dictionary: unit, epsilon, delta, mechanism,
                account, charge_id, charged, parameters, base_model, protected, not_protected, totals, signature,
                out, pairs, model, report.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def silo(
        data: str | PathLike[str] | Sequence[str | PathLike[str] | dict[str, Any]] | Dataset,
        *,
        out: str | PathLike[str],
        coordinator: str | PathLike[str],
        model: str | PathLike[str],
        ledger: str | PathLike[str] | None = None,
        columns: str | dict[str, Any] | None = None,
        vote_values: str | dict[str, Any] | None = None,
        good_from: float | None = None,
        ties: Literal["coin", "drop"] | None = "coin",
        drop_quoting_rows: bool | None = None,
        id_column: str | None = None,
        annotator_column: str | None = None,
        max_per_annotator: int | None = None,
        protect: Literal["person", "row"] | None = None,
        repeats: Literal["once", "separate"] | None = None,
        epsilon: float | None = None,
        account: str | None = None,
        fresh_coins: bool | None = False,
        method: Literal["dp-sgd", "privdpo", "dpo"] | None = "dp-sgd",
        delta: float | None = None,
        clip_norm: float | None = None,
        batch_size: int | None = None,
        quantize: Literal["nf4"] | None = None,
        row_tokens: int | None = None,
    ) -> SiloResult:
        """Train on this silo's data, for a coordinator.

        Returns when the last round has ended. Repeating the call rejoins, at no new cost.

        Args:
            data: private data (files, folders, globs or URIs), or a release
            out: a new or empty folder for the output, or an s3:// URI
            coordinator: the coordinator's URL; the silo's token goes in PRIVRAY_SILO_TOKEN
            model: this silo's copy of the coordinator's base model
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)
            columns: which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)
            vote_values: what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 (default:
                only words such as a, b and tie are read)
            good_from: count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)
            ties: settle each tie by a fair coin, or leave ties out (default: coin)
            drop_quoting_rows: leave out or trim the rows whose text gives a vote away (default: on where votes are
                released or paid for, and their text is not protected)
            id_column: the column of row ids, which are never published, or none (default: one with a name such as
                id)
            annotator_column: the column that says who voted, or none (default: one with a name such as worker or
                user_id)
            max_per_annotator: the most votes to keep from each person (default: 1, or all with central or dp-sgd)
            protect: what ε covers: all that one person gave, or each row alone (default: person, where the data
                says who voted)
            repeats: whether rows that no id, person or time tells apart are one vote, or separate ones (default:
                once, unless that would leave many out)
            epsilon: the privacy budget ε, which private data needs; smaller is more private (default: a release's
                own)
            account: the ledger account to charge (default: the one that knows this data, or a new one)
            fresh_coins: pay again for rows that were released before, with new noise (default: off)
            method: the privacy method; privdpo protects no text, and dpo nothing (default: dp-sgd)
            delta: the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)
            clip_norm: the norm to which DP-SGD clips each pair's gradient (default: 0.1)
            batch_size: pairs in a step, over all workers (default: chosen by the data's size)
            quantize: hold this silo's frozen weights in 4 bits, as QLoRA does (default: they are not quantized)
            row_tokens: tokens in one forward pass; fewer take less memory, and gradients add up over passes
                (default: chosen by the device)

        Returns:
            What `privray federate silo --json` prints, as a dictionary: unit, epsilon, delta, mechanism, account,
                charge_id, charged, parameters, base_model, protected, not_protected, totals, signature, out, pairs,
                silo, rounds.

        Raises:
            InputError: an option or a file cannot be used as given.
            BudgetError: the ledger refused the charge.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

class jobs:
    """Watch and stop jobs on a cluster."""
    @staticmethod
    def list(*, address: str | PathLike[str] | None = None) -> JobList:
        """List the cluster's PrivRay jobs.

        The oldest comes first.

        Args:
            address: the URL of Ray's Jobs API (default: RAY_ADDRESS, or port 8265 here)

        Returns:
            What `privray jobs list --json` prints, as a dictionary: jobs.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def logs(job: str, *, address: str | PathLike[str] | None = None, follow: bool | None = False) -> dict[str, Any]:
        """Show a job's log.

        Gives `job` and `logs`. With `follow`, it shows the log until the job ends, and then returns or fails as
        `submit` would have.

        Args:
            job: the id that `submit` printed
            address: the URL of Ray's Jobs API (default: RAY_ADDRESS, or port 8265 here)
            follow: show the log until the job ends, and exit as the job does (default: off)

        Returns:
            What `privray jobs logs --json` prints, as a dictionary.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def status(job: str, *, address: str | PathLike[str] | None = None) -> JobOutcome:
        """Show a job's state, and its result or error.

        Args:
            job: the id that `submit` printed
            address: the URL of Ray's Jobs API (default: RAY_ADDRESS, or port 8265 here)

        Returns:
            What `privray jobs status --json` prints, as a dictionary: job, name, status, exit_code, started, ended,
                message, result.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def stop(job: str, *, address: str | PathLike[str] | None = None) -> JobState:
        """Stop a job; submitting it again goes on from there.

        What it has paid for is kept.

        Args:
            job: the id that `submit` printed
            address: the URL of Ray's Jobs API (default: RAY_ADDRESS, or port 8265 here)

        Returns:
            What `privray jobs stop --json` prints, as a dictionary: job, name, status, exit_code, started, ended,
                message.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

class budget:
    """Open accounts, and see what they have spent."""
    @staticmethod
    def cancel(charge: str, *, ledger: str | PathLike[str] | None = None) -> Account:
        """Free a reservation that was never committed.

        A committed charge stays for good.

        Args:
            charge: the id of a reservation that a killed run left behind
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)

        Returns:
            What `privray budget cancel --json` prints, as a dictionary: name, unit, spent_epsilon, spent_delta,
                cap_epsilon, cap_delta, purpose, composition, renyi, runs_left, totals, charges.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def create(
        name: str,
        *,
        unit: Literal["vote", "record", "annotator-votes", "annotator-records"],
        epsilon: float,
        ledger: str | PathLike[str] | None = None,
        delta: float | None = None,
        composition: Literal["sum", "renyi"] | None = "sum",
        purpose: str | None = None,
    ) -> Account:
        """Open an account with a cap.

        The cap is final.

        Args:
            name: the account's name
            unit: what ε covers: one vote, one record with its text, or all of one person's votes or records
            epsilon: the most ε that all runs on the account may spend; it can never be raised
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)
            delta: the cap on the total δ (default: 0 for votes, 0.0001 for records)
            composition: how runs add up: by summing ε, or by Rényi accounting, which fits more dp-sgd and synth
                runs (default: sum)
            purpose: what the data may be used for, to show on the sign-off page (default: not stated)

        Returns:
            What `privray budget create --json` prints, as a dictionary: name, unit, spent_epsilon, spent_delta,
                cap_epsilon, cap_delta, purpose, composition, renyi, runs_left, totals, charges.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def history(
        *, ledger: str | PathLike[str] | None = None, account: str | None = None, out: str | PathLike[str] | None = None
    ) -> History:
        """Show or export all that has happened to the ledger.

        The oldest event comes first.

        Args:
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)
            account: show only this account's events (default: all)
            out: export the events to this new .csv or .jsonl file (default: print them)

        Returns:
            What `privray budget history --json` prints, as a dictionary: events, out.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def key(*, ledger: str | PathLike[str] | None = None) -> PublicKey:
        """Print the public key that checks this ledger's receipts.

        Args:
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)

        Returns:
            What `privray budget key --json` prints, as a dictionary: public_key.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def list(*, ledger: str | PathLike[str] | None = None) -> AccountList:
        """List the accounts.

        Args:
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)

        Returns:
            What `privray budget list --json` prints, as a dictionary: accounts.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def show(name: str, *, ledger: str | PathLike[str] | None = None) -> Account:
        """Show an account's spending and charges.

        Args:
            name: the account's name
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)

        Returns:
            What `privray budget show --json` prints, as a dictionary: name, unit, spent_epsilon, spent_delta,
                cap_epsilon, cap_delta, purpose, composition, renyi, runs_left, totals, charges.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

class token:
    """Make and revoke the tokens that open `privray serve`."""
    @staticmethod
    def create(
        name: str,
        *,
        role: Literal["read", "spend", "admin"],
        ledger: str | PathLike[str] | None = None,
        account: str | Sequence[str] | None = [],
    ) -> NewToken:
        """Make a token, and show it once.

        Its secret is under `token`, and cannot be shown again.

        Args:
            name: the token's name, which the history shows
            role: read may use the models and see accounts, spend may charge --account, and admin may do anything
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)
            account: an account that a token with --role spend may charge (default: no account)

        Returns:
            What `privray token create --json` prints, as a dictionary: name, role, accounts, created, revoked,
                token.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def list(*, ledger: str | PathLike[str] | None = None) -> TokenList:
        """List the tokens.

        Revoked ones are listed too. No secret is.

        Args:
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)

        Returns:
            What `privray token list --json` prints, as a dictionary: tokens.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

    @staticmethod
    def revoke(name: str, *, ledger: str | PathLike[str] | None = None) -> Token:
        """Refuse a token from now on.

        Args:
            name: the token's name, which the history shows
            ledger: the ledger's SQLite path, or PostgreSQL's or the budget service's URL (default: PRIVRAY_LEDGER,
                or else a file in PRIVRAY_HOME)

        Returns:
            What `privray token revoke --json` prints, as a dictionary: name, role, accounts, created, revoked.

        Raises:
            InputError: an option or a file cannot be used as given.
            PrivRayError: anything else went wrong.
            OSError: the system refused, as when a disk is full.
        """

@type_check_only
class RewardFunction:
    """In the form of TRL's `reward_funcs`. Prompts and completions are strings or messages, which are read whole."""

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]: ...
    def best_of(self, prompt: Any, completions: Sequence[Any]) -> Any:
        """The one of `completions` that has the highest reward. Of equals, it is the first."""

    def write_receipt(
        self, folder: str | PathLike[str], *, model: str | PathLike[str], ledger: str | PathLike[str] | None = None
    ) -> None:
        """Seal a policy that was trained from `model` on these rewards and public prompts, and on nothing else."""

def rewards(
    release: str | PathLike[str], *, encoder: str | PathLike[str] | None = None, seed: int = 0
) -> RewardFunction:
    """The rewards in a central release, or in what `synth` or `fit-reward` wrote.

    Calling them costs no privacy. For linear rewards, `encoder` says where the encoder is now, if it has moved,
    and `seed` fixes the cluster that a prompt draws.
    """

def trl_tokens(tokenizer: Any, max_length: int = 1024) -> Callable[[dict[str, Any]], dict[str, list[int]]]:
    """Give a function for `Dataset.map`. A tokenizer with no chat template is given PrivRay's."""
