"""The keys of each command's result, which is a plain dictionary. An interval is a 95% one, as [low, high]."""

from typing import Any, NotRequired, TypedDict

Interval = list[float]
Figures = dict[str, Any]


class Cost(TypedDict):
    """Under the unit `none` there is no ε or δ."""

    unit: str
    epsilon: float | None
    delta: float | None


class Claim(Cost):
    mechanism: str


class ReceiptFields(Claim):
    account: str
    charge_id: str
    charged: Cost
    parameters: dict[str, Any]
    base_model: dict[str, str] | None
    protected: str
    not_protected: list[str]
    totals: list[Cost]
    signature: dict[str, str] | None


class Published(ReceiptFields):
    out: str
    pairs: int | None


class Agreement(TypedDict):
    pairs: int
    reward_accuracy: float
    reward_accuracy_interval: Interval
    reward_margin: float
    reward_margin_interval: Interval | None


class HeldOut(TypedDict, total=False):
    """Pairs give the keys of `Agreement`, and thumbs the last three."""

    pairs: int
    reward_accuracy: float
    reward_accuracy_interval: Interval
    reward_margin: float
    reward_margin_interval: Interval | None
    thumbs: int
    reward_auc: float
    reward_auc_interval: Interval


class Saved(TypedDict):
    """Findings are kept in the owner's folder, as JSON and as a page."""

    saved: str
    report: str


class InspectResult(TypedDict):
    shape: str
    files: list[str]
    pairs: int
    ties: int
    annotators: int | None
    annotator_column: str | None
    id_column: str | None
    skipped: int
    skipped_reasons: dict[str, int]
    skipped_rows: list[dict[str, Any]]
    unused_columns: list[str]
    characters: dict[str, dict[str, int]]
    exposed_votes: int
    misread_votes: int
    quoted_rows: int
    repeated_rows: int
    feedback: str
    thumbs_up: int | None
    as_the_model_sees_it: dict[str, list[dict[str, Any]]] | None
    overlapping_rows: int
    samples: list[dict[str, Any]]
    warnings: list[str]


class ScrubResult(TypedDict):
    out: str
    pairs: int
    removed: dict[str, int]
    replaced: dict[str, int]
    skipped: dict[str, int]


class Fit(TypedDict):
    training: str
    fits: bool
    bytes_each: int
    flags: str
    fewest_gpus: int | None
    hours: float | None
    gpu_hours: float | None
    disk_bytes: int


class PlanResult(TypedDict, total=False):
    """A plan for a model alone has only `memory`. With rows, `hours` is for the first way in it that fits."""

    unit: str
    epsilon: float | None
    delta: float | None
    method: str
    rows: int
    annotators: int | None
    batch_size: int
    epochs: int | None
    steps: int
    advice: list[str]
    noise_multiplier: float
    sampling_rate: float
    flip_probability: float
    epsilon_per_visit: float
    effective_sample_size: float
    max_per_annotator: int | None
    best_max_per_annotator: int
    runs_left: int | None
    memory: list[Fit]
    hours: float | None
    gpu_hours: float | None
    disk_bytes: int | None
    modelled: str
    forecast: Figures
    decision: Figures
    saved: str


class Outcome(TypedDict):
    """`ok` is false if the output is damaged, or if its noise leaves nothing to learn from."""

    ok: bool
    problems: list[str]


class ReleaseResult(Published, Outcome):
    pass


class ForgetResult(Published):
    removed: int
    held_by: list[dict[str, str]]
    may_be_held_by: list[dict[str, str]]


class Verdict(TypedDict):
    outcome: str
    reason: str
    advice: str


class AlignResult(Published, Outcome):
    model: str
    report: str
    steps: int
    validation: HeldOut | None
    verdict: Verdict
    rounds: list[Figures]


class SealResult(Published):
    model: str
    parent: str


class ExportResult(SealResult):
    kept_in_bf16: float | None


class SynthResult(Published, Outcome):
    report: str
    generator: dict[str, str | None]
    engine: str
    prompts: int
    dropped: dict[str, int]
    pairs_with_cut_off: int
    candidates: int
    max_new_tokens: int
    temperature: float
    gap_quantile: float
    seed: int


class GroupAgreement(Agreement):
    group: str


class _WinRate(TypedDict, total=False):
    judge: str
    against: str
    prompts: int
    prompts_without_verdict: int
    win_rate: float
    win_rate_interval: Interval
    same_verdict_in_both_orders: float
    characters: float
    characters_interval: Interval | None
    opponent_characters: float
    opponent_characters_interval: Interval | None
    longer_answer_won: float | None
    win_rate_at_equal_length: float | None
    win_rate_at_equal_length_interval: Interval | None
    win_rate_at_equal_kl: float
    win_rate_at_equal_kl_interval: Interval
    no_evidence_because: str | None
    kl: float | None
    kl_interval: Interval | None


class _Drift(TypedDict, total=False):
    """No reward model has these. On thumbs, a policy has `drift` alone."""

    drift: float
    drift_interval: Interval | None
    chosen_log_ratio: float
    chosen_log_ratio_interval: Interval | None
    rejected_log_ratio: float
    rejected_log_ratio_interval: Interval | None


class _Loss(TypedDict, total=False):
    """Conversations with no votes give these, in nats a token. The change is from the base's loss."""

    conversations: int
    loss: float
    loss_interval: Interval | None
    loss_change: float
    loss_change_interval: Interval | None


class EvaluateResult(HeldOut, _Loss, _Drift, _WinRate, Saved):
    run: str
    votes: str
    pairs_in_training_data: int | None
    conclusion: NotRequired[str]
    shareable_page: NotRequired[str]
    compared: NotRequired[list[Figures]]
    differences: NotRequired[list[Figures]]
    groups: NotRequired[list[GroupAgreement]]
    worst_group: NotRequired[GroupAgreement]


class _SweepFindings(TypedDict, total=False):
    """A dry run has none of these, and only `held_out` brings those from `measured` on."""

    ok: bool
    problems: list[str]
    best: list[Figures]
    curve: list[Figures]
    report: str
    measured: list[Figures]
    judge: str | None
    against: str | None
    no_evidence_because: str | None
    owner_report: str
    saved: str


class SweepResult(_SweepFindings):
    out: str
    totals: list[Cost]
    still_to_pay: list[Cost]
    runs: list[Figures]
    dry_run: NotRequired[bool]
    # In a dry run on a capped account: how many more whole sweeps would fit after this one.
    sweeps_left: NotRequired[int]


class _Memorization(TypedDict, total=False):
    training_pairs: int
    unseen_pairs: int
    training_accuracy: float
    training_accuracy_interval: Interval
    unseen_accuracy: float
    unseen_accuracy_interval: Interval
    memorization_advantage: float
    memorization_advantage_interval: Interval


class Guesses(TypedDict):
    canaries: int
    guesses: int
    right: int
    epsilon_lower_bound: float
    most_provable: float
    disproves_claim: bool


class VoteAuditResult(Claim, _Memorization, Saved):
    ok: bool
    problems: list[str]
    target: str
    claim_for_a_vote: Cost | None
    confidence: NotRequired[float]
    attacks: NotRequired[dict[str, Guesses]]


class MembershipAuditResult(Claim, Saved):
    target: str
    members: int
    non_members: int
    attacks: dict[str, Figures]


class InstanceAuditResult(Claim, Saved):
    runs: int
    noise_multiplier: float
    sampling_rate: float
    steps: int
    clip_norm: float
    alpha: float
    worst_case: float
    worst_case_by_step: float
    records: list[Figures]


class BiasResult(Saved):
    models: list[dict[str, Any]]
    benchmarks: dict[str, Figures]


class VerifyResult(ReceiptFields):
    ok: bool
    problems: list[str]
    warnings: list[str]
    created: str
    files_checked: int
    charge_checked: bool
    charge_unchecked_because: str | None
    signature_checked: bool
    runs_left: int | None


class SignOffResult(TypedDict):
    out: str
    ok: bool
    problems: list[str]
    warnings: list[str]
    total: Cost | None
    best_guess: float | None


class ServeResult(TypedDict):
    url: str
    models: list[dict[str, Any]]
    budget: bool
    admin_token: str | None
    in_this_process: bool
    # When it was deployed through Ray's Jobs API.
    command: NotRequired[str]
    job: NotRequired[str]


class CoordinatorResult(Published):
    model: str
    report: str


class SiloResult(Published):
    silo: str
    rounds: int


class Charge(Claim):
    id: str
    account: str
    created: str
    state: str
    out: str
    extends: str | None
    number: int
    events: list[dict[str, Any]]
    divergence: float | None


class RenyiBudget(TypedDict):
    order: int
    used: float
    budget: float


class Account(TypedDict):
    name: str
    unit: str
    spent_epsilon: float
    spent_delta: float
    cap_epsilon: float | None
    cap_delta: float | None
    purpose: str | None
    composition: str
    renyi: RenyiBudget | None
    # How many more charges like the latest would fit.
    runs_left: int | None
    totals: list[Cost]
    charges: list[Charge]


class AccountList(TypedDict):
    accounts: list[Account]


class History(TypedDict):
    events: list[dict[str, Any]]
    out: str | None


class PublicKey(TypedDict):
    public_key: str


class Token(TypedDict):
    name: str
    role: str
    accounts: list[str]
    created: str | None
    revoked: str | None


class NewToken(Token):
    token: str


class TokenList(TypedDict):
    tokens: list[Token]


class JobState(TypedDict):
    job: str
    name: str | None
    status: str
    exit_code: int | None
    started: str | None
    ended: str | None
    message: str | None


class JobOutcome(JobState):
    result: dict[str, Any] | None


class JobList(TypedDict):
    jobs: list[JobState]
