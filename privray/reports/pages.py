"""READMEs, model cards and `report.html`, which see only what is published, and the owner's pages of findings."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from privray.models.source import ADAPTER_CONFIG, is_hub_name, is_of_a_classifier
from privray.privacy.receipt import Receipt
from privray.reports.findings import Result, tables
from privray.reports.words import FILTERS, settings_of
from privray.reward.linear import Rewards
from privray.runtime.home import new_owner_file
from privray.runtime.storage import write_atomically
from privray.synthesis.output import Summary

Metrics = list[dict[str, Any]]

TEMPLATES = Environment(
    loader=PackageLoader("privray.reports"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(FILTERS, quoted=json.dumps)


def write_release_pages(folder: Path, receipt: Receipt) -> None:
    _write(folder / "README.md", "readme.md", receipt, [])
    _write(folder / "report.html", "report.html", receipt, [], charts=[])


def write_run_pages(folder: Path, receipt: Receipt, metrics: Metrics, verdict: dict[str, str] | None = None) -> None:
    from privray.reports.charts import training_charts

    _write(folder / "README.md", "readme.md", receipt, metrics, **_how_to_load(folder / "model"))
    _write(folder / "report.html", "report.html", receipt, metrics, charts=training_charts(metrics), verdict=verdict)


def write_synthesis_pages(folder: Path, receipt: Receipt, rewards: Rewards | None, summary: Summary) -> None:
    """A reward model has no `rewards`, and is one cluster."""
    from privray.reports.charts import synthesis_charts

    clusters, weights = [], rewards.weights if rewards else np.ones(1)
    for number, weight in enumerate(weights):
        own = summary.measures["cluster"] == number
        gaps = summary.measures["gap"][own & summary.kept]
        spread = {"least": gaps.min(), "median": np.median(gaps)} if len(gaps) else None
        clusters.append({"weight": weight, "pairs": len(gaps), "dropped": own.sum() - len(gaps), "gaps": spread})
    kept = summary.measures[summary.kept]
    found = {
        "clusters": clusters,
        "by_topic": rewards is not None and rewards.topics is not None,
        "lengths": {side: np.median(kept[side]) for side in ("chosen", "rejected")},
        "longer_chosen": np.mean(kept["chosen"] > kept["rejected"]),
        "samples": summary.samples,
        "charts": synthesis_charts(weights, summary.measures, summary.kept)[0 if rewards else 1 :],
    }
    _write(folder / "README.md", "readme.md", receipt, [])
    _write(folder / "report.html", "report.html", receipt, [], charts=[], found=found)


def write_model_card(
    folder: Path, receipt: Receipt, metrics: Metrics, base_weights: str, licence: dict[str, str] | None = None
) -> None:
    hub_base = base_weights if is_hub_name(base_weights) else None
    about = {"hub_base": hub_base, "licence": licence or {}, "after_sft": not metrics, **_how_to_load(folder)}
    _write(folder / "README.md", "model_card.md", receipt, metrics, **about)


def write_vouched_card(folder: Path, receipt: Receipt) -> None:
    _write(folder / "README.md", "vouched_card.md", receipt, [])


def _how_to_load(model: Path) -> dict[str, bool]:
    is_adapter = (model / ADAPTER_CONFIG).exists()
    config = json.loads((model / (ADAPTER_CONFIG if is_adapter else "config.json")).read_bytes())
    return {"is_adapter": is_adapter, "is_reward": is_of_a_classifier(config), "has_vision": "vision_config" in config}


def _write(path: Path, template: str, receipt: Receipt, metrics: Metrics, **values: Any) -> None:
    validation = next((row for row in reversed(metrics) if "validation_pairs" in row), None)
    facts = receipt.facts
    values |= {"facts": facts, "training": facts.training, "synthesis": facts.synthesis, "validation": validation}
    page = TEMPLATES.get_template(template).render(receipt=receipt, settings=settings_of(receipt), **values)
    path.write_text(page, encoding="utf-8")


def write_erasure_page(folder: Path, receipt: Receipt) -> None:
    (folder / "README.md").write_text(
        "# Record of an erasure\n\n"
        "Someone was forgotten on the account that `receipt.json` names, and later runs leave them out. No edition\n"
        "could be written without them, so this folder holds no data.\n",
        encoding="utf-8",
    )


_TITLES = {
    "evaluate": "Evaluation",
    "sweep": "What privacy cost",
    "audit votes": "Audit of the votes",
    "audit membership": "Audit of membership",
    "audit instances": "Privacy of single records",
    "bias": "Social bias",
}


def write_findings(path: Path, command: str, result: Result, *, is_private: bool) -> None:
    from privray.reports.finding_charts import finding_charts

    page = TEMPLATES.get_template("findings.html").render(
        title=_TITLES[command],
        date=f"{datetime.now(UTC):%Y-%m-%d}",
        samples=result["samples"] if command == "evaluate" else [],
        subject=", ".join(row["run"] for row in result.get("compared", []) if "run" in row)
        or result.get("target")
        or result.get("out"),
        is_private=is_private and command != "bias",
        conclusion=result.get("conclusion"),
        problems=result.get("problems", []),
        tables=tables(command, result),
        charts=finding_charts(command, result),
    )
    path.write_text(page, encoding="utf-8")


def save_findings(
    command: str,
    result: dict[str, Any],
    *,
    report_key: str = "report",
    page_only: dict[str, Any] | None = None,
    **private: Any,
) -> dict[str, Any]:
    """Keep the findings, and a page of them, in the owner's folder. Results get printed, so text is `page_only`."""
    saved = new_owner_file("evaluations", ".json")
    result = result | {report_key: str(saved.with_suffix(".html"))}
    write_atomically(saved, json.dumps({"format_version": 1, **private, **result}, indent=2))
    write_findings(saved.with_suffix(".html"), command, result | (page_only or {}), is_private=True)
    return result | {"saved": str(saved)}
