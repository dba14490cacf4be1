"""READMEs, model cards and `report.html`. They see only a receipt and published metrics."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from privray.privacy.receipt import Receipt

Metrics = list[dict[str, Any]]

_TEMPLATES = Environment(
    loader=PackageLoader("privray.reports"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["quoted"] = json.dumps


def write_release_pages(folder: Path, receipt: Receipt) -> None:
    _write(folder / "README.md", "readme.md", receipt, [])
    _write(folder / "report.html", "report.html", receipt, [], charts=[])


def write_run_pages(folder: Path, receipt: Receipt, metrics: Metrics) -> None:
    from privray.reports.charts import training_charts

    _write(folder / "README.md", "readme.md", receipt, metrics)
    _write(folder / "report.html", "report.html", receipt, metrics, charts=training_charts(metrics))


def write_model_card(folder: Path, receipt: Receipt, metrics: Metrics, base_weights: str) -> None:
    hub_base = None if Path(base_weights).is_absolute() else base_weights
    _write(folder / "README.md", "model_card.md", receipt, metrics, hub_base=hub_base, after_sft=not metrics)


def _write(path: Path, template: str, receipt: Receipt, metrics: Metrics, **values: Any) -> None:
    validation = next((row for row in reversed(metrics) if "validation_pairs" in row), None)
    page = _TEMPLATES.get_template(template).render(
        receipt=receipt, training=receipt.parameters.get("training"), validation=validation, **values
    )
    path.write_text(page, encoding="utf-8")
