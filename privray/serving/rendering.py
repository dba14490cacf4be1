"""What the dashboard draws, and its templates, under a policy that lets a page load nothing from elsewhere."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.ticker import MaxNLocator

from privray.ledger.accounts import Account
from privray.ledger.tokens import Token
from privray.privacy.receipt import Kind, Receipt
from privray.reports.words import FILTERS
from privray.serving.catalogue import BEFORE, ServedModel

_UNFINISHED = (Kind.UNFINISHED_RUN, Kind.REWARDS)


def spending_chart(account: Account) -> dict[str, Any]:
    """Places are shares of the plot, from its left and from its top. A Rényi account's is in percent of its budget."""
    unit, budget, end = account.spent().unit, account.terms.budget, datetime.now(UTC)
    paid = [(c, cost) for c in account.charges if not c.extends and (cost := c.cost.as_unit(unit))]
    times = [datetime.fromisoformat(charge.created) for charge, _ in paid]
    amounts = (100 * (charge.divergence or 0) / budget if budget else cost.epsilon for charge, cost in paid)
    totals = [float(total) for total in accumulate(amounts)]
    cap = 100 if budget else float(account.cap.epsilon) if account.cap else None
    span = max(end - min(times, default=end), timedelta(minutes=5)) * 1.08
    ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(0, max(cap or 0, *totals[-1:], 0) or 1)
    points = [(1 - (end - time) / span, 1 - total / ticks[-1]) for time, total in zip(times, totals, strict=True)]
    form = "%H:%M" if span < timedelta(hours=12) else "%d %b %H:%M" if span < timedelta(days=4) else "%d %b %Y"
    return {
        "line": "M0,1" + "".join(f"H{x:.4f}V{y:.4f}" for x, y in points) + "H1",
        "cap": cap and 1 - cap / ticks[-1],
        "levels": [(1 - tick / ticks[-1], f"{tick:g}{'%' if budget else ''}") for tick in ticks],
        "dates": [(share, (end - span * (1 - share)).strftime(form)) for share in (0, 0.5, 1)],
    }


@dataclass
class Node:
    number: int
    output: str
    receipt: Receipt
    children: list["Node"] = field(default_factory=list)


def lineage(signed: list[tuple[int, str, Receipt]]) -> dict[str, list[Node]]:
    """For each charge, what was made with it, each under what it was made from."""
    # A job signs when it has paid, and again when it has finished. The later receipt replaces the earlier.
    finished = {(r.charge_id, output, r.mechanism) for _, output, r in signed if r.kind not in _UNFINISHED}
    nodes: dict[str, Node] = {}
    roots: dict[str, list[Node]] = {}
    for number, output, receipt in signed:
        is_replaced = receipt.kind in _UNFINISHED and (receipt.charge_id, output, receipt.mechanism) in finished
        # A run begins with a copy of its release, under the very same receipt.
        if is_replaced or (identity := receipt.model_dump_json()) in nodes:
            continue
        sources = [parent for parent in receipt.parents if parent.charge_id == receipt.charge_id]
        parent = nodes.get(sources[0].model_dump_json()) if sources else None
        nodes[identity] = Node(number, output, receipt)
        (parent.children if parent else roots.setdefault(receipt.edition, [])).append(nodes[identity])
    return roots


def compared(models: list[ServedModel]) -> dict[str, str]:
    """Give the words for each name that can answer. A model is followed by what it started from, if that is loaded."""
    choices = {}
    for model in models:
        choices[model.name] = f"{model.name}: {model.card()['guarantee']}"
        if model.reference:
            choices[model.name + BEFORE] = f"{model.name}, before it was aligned"
    return choices


_SHOWN_AT_MOST = 200
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_TEMPLATES = Environment(
    loader=PackageLoader("privray.serving.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(chart_of=spending_chart, compared=compared, most=_SHOWN_AT_MOST)
_TEMPLATES.filters.update(FILTERS)


def rendered(name: str, status: int, values: dict[str, Any], headers: dict[str, str] | None = None) -> HTMLResponse:
    page = _TEMPLATES.get_template(f"{name}.html").render(page=name, **values)
    return HTMLResponse(page, status, _HEADERS | (headers or {}))


def error_page(status: int, cause: str, token: Token | None, headers: dict[str, str] | None = None) -> HTMLResponse:
    title = {400: "That address is not valid", 404: "Not found", 503: "Not available"}.get(status, "Not allowed")
    return rendered("error", status, {"token": token, "title": title, "cause": cause}, headers)
