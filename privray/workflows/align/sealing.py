"""Finish a run: its receipt, its model cards and its report."""

from pathlib import Path
from typing import Any

from privray.artifacts.lineage import inherited_limits, inherited_receipts
from privray.artifacts.publishing import signer_after
from privray.artifacts.releases import holds_pairs, summary
from privray.artifacts.specs import SETTINGS
from privray.models.source import ModelSource
from privray.privacy.facts import Facts, Training
from privray.privacy.receipt import RANDOMIZED_RESPONSE, Claim, Kind, ModelName, Receipt, read_receipt
from privray.privacy.risk import as_outcome, hopeless_because
from privray.reports.pages import write_model_card, write_run_pages
from privray.runtime.console import say, warn
from privray.runtime.errors import PrivRayError
from privray.runtime.home import charge_folder
from privray.runtime.storage import files_under
from privray.training.progress import read_metrics
from privray.training.verdict import DAMAGED, HOPELESS, held_out_signal, kept_row, verdict
from privray.workflows.align.options import AlignOptions

_SETTINGS = {
    "objective",
    "loss",
    "denoise",
    "sft",
    "lora",
    "lora_rank",
    "batch_size",
    "learning_rate",
    "beta",
    "max_length",
    "precision",
    "seed",
}
_SETTINGS_IF_GIVEN = (
    "lora_alpha",
    "lora_targets",
    "peft_config",
    "quantize",
    "related_batches",
    "encoder",
    "prior",
    "rounds",
    "kl",
    "round_prompts",
    "candidates",
)


_OF_A_ROUND = ("round", "kl", "reward_gain", "length_ratio", "variety_ratio", "is_kept")


def seal_run(
    out: Path, options: AlignOptions, base: ModelSource, stages: dict[Path, int], facts: dict[str, Any]
) -> None:
    """Replace the receipt that `out` began with. That comes last, as it marks the run finished.

    `stages` has each model's folder and its steps, and `facts` what else the receipt should say of the training.
    """
    begun = read_receipt(out)
    inherited = inherited_receipts(base)
    limits = begun.not_protected + inherited_limits(inherited, "base model", base)
    if options.prompts:
        limits.append("The prompts given with --prompts, which are taken as public, and which the model may repeat.")
    training = options.model_dump(include={*_SETTINGS, *options.given(*_SETTINGS_IF_GIVEN)})
    training |= {"steps": list(stages.values()), "model_kind": options.kind.name} | facts
    metrics = read_metrics(out / "metrics.jsonl")
    if "kept_step" in (metrics[-1] if metrics else {}):
        training["kept_step"] = metrics[-1]["kept_step"]
        say(f"Kept the weights of step {training['kept_step']:,}: later ones were damaged, or worse.")
    if metrics and not options.rounds and (signal := held_out_signal(kept_row(metrics))) is not None:
        # What is made from a reward model's scores is judged by it.
        training["signal"] = round(min(signal, begun.facts.signal.z) if begun.facts.signal else signal, 2)
    if lost := sum(training["steps"]) - len(metrics):
        if not any(row["stage"] == "dpo" or options.takes_conversations for row in metrics):
            raise PrivRayError("every step that was paid for was lost in a crash; a new run needs a new --out and ε")
        warn(f"{lost:,} steps were lost in a crash. They stay spent, and were not taken again.")
        training["lost_steps"] = lost
    # Flipped votes can be trained on by several methods. Other releases are named for what made them.
    mechanism = options.method if begun.mechanism == RANDOMIZED_RESPONSE else begun.mechanism
    parents = [begun.as_parent(), *inherited] if holds_pairs(out) or options.rounds else inherited
    claim = Claim(
        mechanism,
        begun.guarantee,
        begun.facts | Facts(training=Training.model_validate(training)),
        begun.protected,
        limits,
    )
    receipt = Receipt.making(claim, begun.paid, parents, ModelName(name=base.name, revision=base.revision))
    sign = signer_after(out, options.ledger, out)
    digests: dict[str, str] = {}
    for folder in stages:
        # A model's folder often travels alone, so it carries the receipt too.
        write_model_card(folder, receipt, metrics if folder.name == "model" else [], base.weights.name, base.licence)
        digests |= {f"{folder.name}/{name}": own for name, own in receipt.seal(folder, sign=sign).files.items()}
    write_run_pages(out, receipt, metrics, _verdict(receipt, metrics))
    receipt.seal(out, [name for name in files_under(out) if name != SETTINGS], sign, digests)
    (out / SETTINGS).unlink(missing_ok=True)


def run_summary(out: Path) -> dict[str, Any]:
    receipt, metrics = read_receipt(out), read_metrics(out / "metrics.jsonl")
    kept = kept_row(metrics)
    validation = {name.removeprefix("validation_"): kept[name] for name in kept if name.startswith("validation_")}
    found = _verdict(receipt, metrics)
    return {
        **summary(out, receipt),
        **as_outcome(f"{found['outcome']}: {found['reason']}" if found["outcome"] in (DAMAGED, HOPELESS) else None),
        "model": str(out / "model"),
        "report": str(out / "report.html"),
        "steps": metrics[-1]["step"],
        "validation": validation or None,
        "rounds": [{name: row[name] for name in _OF_A_ROUND} for row in metrics if "is_kept" in row],
        "verdict": found,
    }


def _verdict(receipt: Receipt, metrics: list[dict[str, Any]]) -> dict[str, str]:
    # A method that holds true votes publishes few metrics. Drift is measured on public text, so it may be told.
    owners = read_metrics(charge_folder(receipt.charge_id) / "metrics.jsonl")
    drifts = {row["step"]: {"perplexity_ratio": row["perplexity_ratio"]} for row in owners if "perplexity_ratio" in row}
    facts = receipt.facts
    signal = 0 if facts.random_reward else facts.signal.z if facts.signal else None
    judged_by_reward = (receipt.parents[0].kind if receipt.parents else None) in (Kind.PREDICTED, Kind.SYNTHETIC)
    if facts.training and facts.training.rounds:
        signal, judged_by_reward = facts.training.signal, True
    return verdict(
        [row | drifts.get(row["step"], {}) for row in metrics],
        signal,
        judged_by_reward=judged_by_reward,
        hopeless_because=hopeless_because(receipt),
    )
