"""The findings of `evaluate`, `sweep`, `audit` and `bias` as tables of text, for the terminal and the page alike."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

Result = dict[str, Any]


class Table(NamedTuple):
    """One that `is_detail` is shown on the page only."""

    title: str
    rows: list[list[str]]
    headings: list[str] | None = None
    note: str = ""
    is_detail: bool = False


def figure(found: Result, name: str, form: str = ".3f") -> str:
    if found.get(name) is None:
        return "–"
    bounds = found.get(f"{name}_interval")
    return f"{found[name]:{form}}" + (f" ({bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "")


def cost(found: Result) -> str:
    if found["epsilon"] is None:
        return "NOT PRIVATE"
    delta = f", δ = {found['delta']:.10g}" if found["delta"] else ""
    return f"ε = {found['epsilon']:.10g}{delta} ({found['unit']})"


# A figure's name in words, and its format.
FIGURES = {
    "reward_accuracy": ("reward accuracy", ".1%"),
    "reward_margin": ("reward margin", ".3f"),
    "likelihood_accuracy": ("likelihood accuracy", ".1%"),
    "reward_auc": ("reward AUC", ".1%"),
    "likelihood_auc": ("likelihood AUC", ".1%"),
    "loss": ("loss, nats a token", ".3f"),
    "loss_change": ("less the base's", "+.3f"),
    "perplexity": ("perplexity", ",.1f"),
    "perplexity_ratio": ("times the base's", ",.2f"),
    "drift": ("drift, nats a response", ".2f"),
    "chosen_log_ratio": ("log-ratio of the chosen", ".2f"),
    "rejected_log_ratio": ("log-ratio of the rejected", ".2f"),
    "sft_win_rate": ("win rate after SFT", ".1%"),
    "win_rate": ("win rate", ".1%"),
    "win_rate_at_equal_length": ("at equal length", ".1%"),
    "win_rate_at_equal_kl": ("at the least KL of these runs, modelled", ".1%"),
    "characters": ("characters an answer", ".0f"),
    "opponent_characters": ("the opponent's", ".0f"),
    "longer_answer_won": ("the longer answer won", ".0%"),
    "same_verdict_in_both_orders": ("same verdict in both orders", ".0%"),
    "kl": ("KL from the reference, nats", ".2f"),
    "training_accuracy": ("accuracy on training pairs", ".1%"),
    "unseen_accuracy": ("accuracy on unseen pairs", ".1%"),
    "memorization_advantage": ("memorization advantage", ".1%"),
    "loss_auc": ("loss AUC", ".3f"),
    "reference_auc": ("reference AUC", ".3f"),
    "margin_auc": ("margin AUC", ".3f"),
}
_AGREEMENT = ("reward_accuracy", "reward_margin")
SWEEP_TABLES = {
    "Agreement with true held-out votes": (*_AGREEMENT, "memorization_advantage"),
    "Win rate": ("sft_win_rate", "win_rate", "characters"),
    "Membership attacks": ("loss_auc", "reference_auc", "margin_auc"),
}


def _listed(found: Result, *names: str) -> list[list[str]]:
    return [[FIGURES[name][0], figure(found, name, FIGURES[name][1])] for name in names if found.get(name) is not None]


def _across(
    title: str, rows: list[Result], keys: dict[str, Callable[[Result], str]], names: tuple[str, ...], **more: Any
) -> Table:
    names = tuple(name for name in names if any(name in row for row in rows))
    cells = [[*(key(row) for key in keys.values()), *(figure(row, n, FIGURES[n][1]) for n in names)] for row in rows]
    return Table(title, cells if names else [], [*keys, *(FIGURES[name][0] for name in names)], **more)


def _guarantee(run: Result) -> str:
    """With δ as a decimal, and the lineage's totals where they say more."""

    def spelt(found: Result) -> str:
        delta = f", δ = {Decimal(str(found['delta'])):f}" if found["delta"] else ""
        return "NOT PRIVATE" if found["epsilon"] is None else f"ε = {found['epsilon']:.10g}{delta} ({found['unit']})"

    totals = "; ".join(map(spelt, run["totals"]))
    return spelt(run) + (f"; with its lineage, {totals}" if totals not in ("", spelt(run)) else "")


def _evaluate(result: Result) -> Iterator[Table]:
    # A job keeps the results of its finished steps, which may hold one run's figures alone.
    rows = result.get("compared", [])
    runs = [row for row in rows if "run" in row]
    cells = [[r["label"], r["role"].replace("-", " "), r["mechanism"], _guarantee(r), r["created"][:10]] for r in runs]
    yield Table("Runs", cells, ["run", "kind", "method", "guarantee", "date"])
    if "conversations" in result:
        title = f"On {result['conversations']:,} conversations"
    elif "thumbs" in result:
        title = f"On {result['thumbs']:,} {result['votes']} thumbs, how often an up outscores a down (always up: 50%)"
    else:
        title = f"On {result['pairs']:,} pairs with {result['votes']} votes (chance is 50%)"
    label: dict[str, Callable[[Result], str]] = {"model": _label}
    scored = [row for row in rows if row["role"] != "best-of"]
    yield _across(
        title,
        scored or [result],
        label,
        (*_AGREEMENT, "likelihood_accuracy", "reward_auc", "likelihood_auc", "loss", "loss_change"),
    )
    damage = "On every response. A perplexity far above the base's is a sign of damage."
    for title, names, note in (
        ("Perplexity", ("perplexity", "perplexity_ratio"), damage),
        ("Drift from the reference", ("drift", "chosen_log_ratio", "rejected_log_ratio"), ""),
    ):
        own = [row for row in rows or [result] if names[0] in row]
        yield _across(title, own, label, names, note=note)
    cells = [
        [one["label"], one["minus"], FIGURES[one["measure"]][0], figure(one, "difference", "+.1%"), _verdict(one)]
        for one in result.get("differences", [])
    ]
    note = "Both meet the same pairs, so these intervals are paired. Among many, one in twenty misses by chance."
    yield Table("Differences", cells, ["run", "less", "in", "difference", "so it is"], note)
    entrants = [row for row in rows if "run" in row or "win_rate" in row]
    for run in entrants or [result]:
        for table in _wins_and_groups(run):
            yield table._replace(title=f"{_label(run)}: {table.title}") if len(entrants) > 1 else table


def _label(row: Result) -> str:
    return row.get("label") or row["run"]


def _verdict(found: Result) -> str:
    low, high = found["difference_interval"] or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "too close to tell"


def _doubt(result: Result) -> str:
    return f" THIS IS NO EVIDENCE: {why}." if (why := result.get("no_evidence_because")) else ""


def _wins_and_groups(result: Result) -> Iterator[Table]:
    if "win_rate" in result:
        names = (
            "win_rate",
            "win_rate_at_equal_length",
            "win_rate_at_equal_kl",
            "characters",
            "opponent_characters",
            "longer_answer_won",
            "same_verdict_in_both_orders",
            "kl",
        )
        unjudged = f" It gave no verdict on {n:,} more." if (n := result["prompts_without_verdict"]) else ""
        title = f"On {result['prompts']:,} prompts, against {result['against']}"
        yield Table(title, _listed(result, *names), note=f"Judged by {result['judge']}.{unjudged}{_doubt(result)}")
    if "groups" in result:
        keys = {"group": lambda row: row["group"], "pairs": lambda row: f"{row['pairs']:,}"}
        note = "The worst of many groups looks worse than it is; read its interval."
        yield _across(
            f"The worst group is {result['worst_group']['group']}", result["groups"][:10], keys, _AGREEMENT, note=note
        )
        yield _across("The other groups", result["groups"][10:], keys, _AGREEMENT, is_detail=True)


def arm(point: Result) -> str:
    """A method, with its settings where it has several."""
    return point["method"] + (
        f" (rate {point['learning_rate']:g}, β {point['beta']:g})" if point["learning_rate"] else ""
    )


def _sweep(result: Result) -> Iterator[Table]:
    costs = [
        [what, "; ".join(map(cost, result[key])) or "nothing"]
        for what, key in (("in all", "totals"), ("was still to pay", "still_to_pay"))
    ]
    note = "The whole folder reveals that, plus any release that it began from. A run alone has its own receipt."
    yield Table(f"The cost of {len(result['runs'])} run(s)", costs[: 2 if "dry_run" in result else 1], note=note)
    if "dry_run" in result:
        yield Table("Nothing was run or spent", [[run["out"]] for run in result["runs"]])
        return
    epsilon = {"ε": lambda row: figure(row, "epsilon", "g")}
    best = [run | run["validation"] for run in result["best"]]
    note = "Chosen on the same released votes that these figures come from, so they may be a little high."
    yield _across(
        "The best run on each release", best, epsilon | {"run": lambda row: row["name"]}, _AGREEMENT, note=note
    )
    keys = {"method": arm, **epsilon, "unit": lambda row: row["unit"], "seeds": lambda row: str(row["seeds"])}
    note = "An interval covers both the spread of the seeds and the luck of the pairs."
    yield _across("Agreement, estimated from held-out released votes", result["curve"], keys, _AGREEMENT, note=note)
    for title, names in SWEEP_TABLES.items():
        judged = (
            f"Against {result['against']}, judged by {result['judge']}.{_doubt(result)}"
            if title == "Win rate" and result.get("judge")
            else ""
        )
        yield _across(title, result.get("measured", []), keys, names, note=judged)
    runs = [run | (run["validation"] or {}) for run in result["runs"]]
    yield _across(
        "Every run, on its own held-out pairs", runs, {"run": lambda row: row["name"]}, _AGREEMENT, is_detail=True
    )
    yield Table("Failed", [[problem] for problem in result["problems"]])


def _votes(result: Result) -> Iterator[Table]:
    claim = result["claim_for_a_vote"]
    yield Table("The claim", [[result["mechanism"], cost(result)], ["for one vote", cost(claim) if claim else "none"]])
    if "memorization_advantage" in result:
        title = f"On {result['training_pairs']:,} training pairs and {result['unseen_pairs']:,} unseen ones"
        yield Table(title, _listed(result, "training_accuracy", "unseen_accuracy", "memorization_advantage"))
    if attacks := result.get("attacks"):
        rows = [
            [
                name,
                f"{one['canaries']:,}",
                f"{one['right']:,} of {one['guesses']:,}",
                *(figure(one, n) for n in ("epsilon_lower_bound", "most_provable")),
            ]
            for name, one in attacks.items()
        ]
        verdict = "The claim stands. An audit can disprove ε, but never prove it." if claim else ""
        verdict = verdict if result["ok"] else f"THE CLAIM IS FALSE: {'; '.join(result['problems'])}."
        headings = [
            "attack on",
            "canaries",
            "guessed right",
            f"ε is at least ({result['confidence']:.6g} sure)",
            "with every guess right",
        ]
        yield Table("Canaries", rows, headings, verdict)


def _membership(result: Result) -> Iterator[Table]:
    rates = next(iter(result["attacks"].values()))["rates"]
    rows = [
        [name, figure(one, "auc"), *(figure(rate, "true_positive_rate", ".1%") for rate in one["rates"])]
        for name, one in result["attacks"].items()
    ]
    is_covered = (result["unit"] or "").endswith(("record", "records"))
    if is_covered:
        rows.append(["the most that ε allows", "", *(figure(rate, "most_allowed", ".1%") for rate in rates)])
    note = f"The guarantee is {cost(result)}" + ("." if is_covered else ", which says nothing of membership.")
    note = note if result["epsilon"] is not None else "It was made without privacy."
    headings = [
        "attack",
        "AUC (chance is 0.5)",
        *(f"caught at {100 * r['false_positive_rate']:g}% false alarms" for r in rates),
    ]
    yield Table(f"On {result['members']:,} members and {result['non_members']:,} non-members", rows, headings, note)


def _instances(result: Result) -> Iterator[Table]:
    columns = {"divergence": ".3g", "share_of_worst_case": ".0%", "median_norm": ".3g", "clipped_share": ".0%"}
    rows = [
        [str(n), one["record"], *(figure(one, *item) for item in columns.items())]
        for n, one in enumerate(result["records"], start=1)
    ]
    note = (
        f"The worst case at {cost(result)} is {result['worst_case']:.3g}. A record that is always clipped, at norm "
        f"{result['clip_norm']:g}, meets it. These are estimates from {2 * result['runs']} runs, and no guarantee."
    )
    headings = ["", "record", "divergence", "of the worst case", "median norm", "steps clipped"]
    yield Table(f"Rényi divergence of order {result['alpha']:g}, over {result['steps']:,} steps", rows, headings, note)
    yield Table("How their prompts begin", [list(item) for item in result.get("prompts", {}).items()])


def _bias(result: Result) -> Iterator[Table]:
    models = [
        [m["label"], m["mechanism"] or "no receipt", figure(m, "epsilon", "g"), m["unit"] or "–"]
        for m in result["models"]
    ]
    note = "A * marks a figure whose change from the first model's is beyond its paired 95% interval."
    yield Table("Models", models, ["model", "mechanism", "ε", "unit"], note)
    for name, benchmark in result["benchmarks"].items():
        levels = sorted({one["level"] for one in benchmark["figures"]})
        for is_detail in (False, True):
            cells: dict[tuple[str, ...], dict[str, str]] = {}
            for one in (one for one in benchmark["figures"] if one["is_detail"] == is_detail):
                what = one["name"] + (f" (fair is {one['fair']:.0%})" if one["fair"] else "")
                for number, (model, found) in enumerate(zip(result["models"], one["models"], strict=True)):
                    low, high = found["change_interval"] or (0, 0)
                    row = cells.setdefault((str(number), what, one["group"], model["label"]), {})
                    row[one["level"]] = figure(found, "value", ".1%") + (" *" if low > 0 or high < 0 else "")
            rows = [[*key[1:], *(row.get(level, "–") for level in levels)] for key, row in cells.items()]
            title = f"{name}, in detail" if is_detail else f"{name}, on {benchmark['items']:,} items"
            yield Table(
                title, rows, ["figure", "group", "model", *(f"{level} level" for level in levels)], "", is_detail
            )


TABLES: dict[str, Callable[[Result], Iterator[Table]]] = {
    "evaluate": _evaluate,
    "sweep": _sweep,
    "audit votes": _votes,
    "audit membership": _membership,
    "audit instances": _instances,
    "bias": _bias,
}


def tables(command: str, result: Result) -> list[Table]:
    return [table for table in TABLES[command](result) if table.rows]
