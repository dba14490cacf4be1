"""`privray plan`: what a budget buys, before anything is spent."""

from typing import Any

from privray.workflows.plan import schedule
from privray.workflows.plan.options import PlanOptions


def run(options: PlanOptions) -> dict[str, Any]:
    if options.model is None:
        return _privacy(options)
    from privray.workflows.plan import card

    privacy = _privacy(options) if options.plans_privacy else {}
    if options.data:
        options = options.model_copy(update={"annotators": privacy["annotators"], "method": privacy["method"]})
    return privacy | card.run(options, privacy.get("rows", options.rows))


def _privacy(options: PlanOptions) -> dict[str, Any]:
    if not options.data:
        return schedule.run(options)
    # Its imports take a second, which a plan from --rows need not wait for.
    from privray.workflows.plan import forecast

    return forecast.run(options)
