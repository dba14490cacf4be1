"""Each command's result, in words."""

import json
import shlex
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from privray.privacy.facts import Facts
from privray.reports.findings import TABLES, Result, figure, tables
from privray.reports.findings import cost as _cost
from privray.runtime.console import harmless


def forecast_lines(result: Result) -> Iterator[str]:
    found = result["forecast"]
    people = f", from {result['annotators']:,} annotators" if result["annotators"] else ""
    yield f"Forecast for {result['rows']:,} votes{people}."
    yield f"It read {found['sampled_rows']:,} of them, on {found['prompts']:,} prompts; {found['ties']:,} are ties."
    yield "Agreement with votes on held-out prompts, with 95% intervals:"
    yield f"  {'no privacy':<17}{figure(found, 'no_privacy', '.1%')}"
    yield f"  {'the longer wins':<17}{figure(found, 'longer_wins', '.1%')}"
    yield f"  {'':<17}{'privdpo':<25}{'central':<25}choose"
    for row in found["epsilons"]:
        flipped, central = (figure(row, name, ".1%") for name in ("flipped", "central"))
        yield f"  ε = {row['epsilon']:<13g}{flipped:<25}{central:<25}{row['choose']}"
    yield "Figures from true votes are not private and were not charged: they are for the data's owner."
    yield f"Saved in the owner's folder: {result['saved']}"


def describe(command: str, result: Result) -> str:
    if result.get("withheld"):
        return harmless(f"These figures are for the data's owner, in {result['saved']}")
    lines, warnings = list(_DESCRIBERS[command](result)), [f"WARNING: {text}" for text in result.get("warnings", [])]
    # What is not protected keeps the last lines.
    ordered = warnings + lines if "not_protected" in result else lines + warnings
    # A line break in a name must not start a line of its own.
    return "\n".join(harmless(line, one_line=True) for line in ordered)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _turn(speaker: str, said: Any) -> list[str]:
    text = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
    text = text if len(text) <= 400 else f"{text[:280]} […] {text[-100:]}"
    return (f"  {speaker + ':':<11}" + textwrap.indent(text, " " * 13).lstrip(" ")).split("\n")


def _inspect(result: Result) -> Iterator[str]:
    for number, sample in enumerate(result["samples"], start=1):
        yield f"Sample {number}" + (" (a tie)" if sample["tie"] else "")
        for turn in sample["prompt"]:
            yield from _turn(turn["role"], turn["content"])
        if "completion" in sample:
            yield from _turn({True: "up", False: "down", None: "reply"}[sample.get("label")], sample["completion"])
        else:
            for side in ("chosen", "rejected"):
                yield from _turn("tied" if sample["tie"] else side, sample[side])
        yield ""
    for name, runs in (result["as_the_model_sees_it"] or {}).items():
        for run in runs:
            yield f"{name} ({run['tokens']} tokens, {'scored' if run['scored'] else 'not scored'}): {run['text']!r}"
    people = f", from {result['annotators']:,} people in {result['annotator_column']!r}" if result["annotators"] else ""
    yield f"Shape:           {result['shape']}, in {_count(len(result['files']), 'file')}"
    if result["feedback"] == "conversations":
        yield f"Conversations:   {result['pairs']:,}{people}, with no votes; `align --objective sft` trains on them"
    elif result["feedback"] == "thumbs":
        yield f"Thumbs:          {result['pairs']:,}, of which {result['thumbs_up']:,} are up{people}"
    else:
        yield f"Pairs:           {result['pairs']:,}, of which {result['ties']:,} are ties{people}"
    for name, size in result["characters"].items():
        spread = f"median {size['median']:,}, 95th percentile {size['p95']:,}, longest {size['max']:,}"
        yield f"{name.capitalize() + ' length:':<17}{spread} characters"
    yield f"Unused columns:  {', '.join(result['unused_columns']) or 'none'}"
    yield f"Skipped:         {result['skipped']:,}"
    for reason, count in result["skipped_reasons"].items():
        places = [row["place"] for row in result["skipped_rows"] if row["reason"] == reason][:3]
        yield f"  {count:,} because {reason}" + (f" (first at {', '.join(places)})" if places else "")
    misread = f" (the same guess is wrong for {result['misread_votes']:,})" if result["misread_votes"] else ""
    if result["feedback"] != "conversations":
        yield f"Exposed votes:   {result['exposed_votes']:,} can be guessed from the text alone{misread}"
    if result["repeated_rows"] or result["overlapping_rows"]:
        yield (
            f"Repeats:         {result['repeated_rows']:,} rows repeat a pair, and {result['overlapping_rows']:,} "
            "share a response with another row"
        )
        if not result["annotators"]:
            yield f"{'':<17}No column says who voted, so ε covers one row. If one does, give --annotator-column."
    yield "Nothing was charged. This shows true votes, so it is for the data's owner alone."


def _scrub(result: Result) -> Iterator[str]:
    yield f"Wrote {result['pairs']:,} pairs to {result['out']}."
    yield "Removed:   " + ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in result["removed"].items())
    yield "Replaced:  " + (", ".join(f"{count:,} <{kind}>" for kind, count in result["replaced"].items()) or "nothing")
    yield "Scrubbing misses some details and is no guarantee. The file has true votes, and is as private as the data."


def _coordinator(result: Result) -> Iterator[str]:
    yield f"Model:      {result['model']}"
    yield f"Report:     {result['report']}"
    for name, silo in (Facts.of_result(result).silos or {}).items():
        yield f"  silo {name}: {silo.guarantee}, in {_count(silo.rounds, 'round')}"
    yield from _guarantee(result)


def _silo(result: Result) -> Iterator[str]:
    yield f"The coordinator has the model. The receipt of silo {result['silo']} is in {result['out']}."
    yield from _guarantee(result)


def _plan(result: Result) -> Iterator[str]:
    yield from _noise(result) if "method" in result else ()
    if "memory" in result:
        yield "Estimated memory for each GPU, in bf16:"
    for way in result.get("memory", ()):
        instead = f"; it needs {way['fewest_gpus']} such GPUs" if way["fewest_gpus"] else ""
        outcome = ", with ".join(filter(None, ["fits", way["flags"]])) if way["fits"] else f"does not fit{instead}"
        yield f"  {way['training']:<14}{way['bytes_each'] / 2**30:>7,.1f} GiB  {outcome}"
        if way["fits"] and way["hours"] is not None:
            time = f"{way['hours']:,.2f} hours, {way['gpu_hours']:,.1f} GPU hours"
            yield f"  {'':<27}{time} and {way['disk_bytes'] / 2**30:,.0f} GiB of disk"
    if "modelled" in result:
        yield result["modelled"]
    yield "Nothing was spent."
    if decision := result.get("decision"):
        yield from _decision(decision, result["annotators"] or result["rows"])


def _decision(decision: Result, count: int) -> Iterator[str]:
    who, whose = ("person", "any one person's votes") if decision["protect"] == "person" else ("row", "any one vote")
    if decision["too_few_people"]:
        cure = "Collect more people's votes, or use --protect row" if who == "person" else "Collect more votes"
        what = "people" if who == "person" else "votes"
        yield f"Decision: too few {what}. With {count:,}, expect mostly noise. {cure}."
    else:
        yield f"Decision: protect each {who} with {decision['method']} at ε = {decision['epsilon']:g}."
    yield f"  Agreement with new votes: {figure(decision, 'agreement', '.1%')}."
    yield f"  An attacker with even odds on {whose} guesses right at most {decision['best_guess']:.0%} of the time."
    yield f"  {decision['command']}"


def _noise(result: Result) -> Iterator[str]:
    steps = f"{result['steps']:,} steps of {result['batch_size']:,} rows"
    yield f"{result['method']} on {result['rows']:,} rows at {_cost(result)}, in {steps}"
    for name, label, form in (
        ("noise_multiplier", "Noise multiplier σ", "g"),
        ("sampling_rate", "Sampling rate", ".4g"),
        ("max_per_annotator", "Votes from each person", ","),
        ("flip_probability", "Flip rate", ".1%"),
        ("epsilon_per_visit", "ε for each epoch", ".4g"),
        ("effective_sample_size", "Effective sample size", ",.0f"),
    ):
        if result.get(name) is not None:
            yield f"  {label + ':':<24}{result[name]:{form}}"
    if "forecast" in result:
        yield from forecast_lines(result)
    yield from _room(result, "more like this one")
    yield "Advice:"
    yield from (f"  - {advice}" for advice in result["advice"])


def _guarantee(result: Result) -> Iterator[str]:
    if not result.get("ok", True) and "verdict" not in result:
        yield from (f"FAILED:     {problem}." for problem in result["problems"])
    yield f"Guarantee:  {_cost(result)}, on account {result['account']}"
    if (totals := "; ".join(map(_cost, result["totals"]))) != _cost(result):
        yield f"In all:     {totals}, counting everything that this was made from"
    yield f"Protected:  {result['protected']}"
    yield "Not protected:"
    yield from (f"  - {limit}" for limit in result["not_protected"])


def _release(result: Result) -> Iterator[str]:
    facts, how = Facts.of_result(result), f"{result['mechanism']} gave each its vote"
    if facts.signal:
        how = f"a private reward voted on each, and its signal is {facts.signal.z:.1f} standard errors above chance"
        how += f". This is edition {facts.edition_number} of {facts.editions}" if facts.editions > 1 else ""
    elif facts.flip_probability:
        how = f"each vote was flipped with probability {facts.flip_probability:.1%}"
    yield f"Released {_count(result['pairs'], 'row')} to {result['out']}; {how}."
    yield from _guarantee(result)


def _forget(result: Result) -> Iterator[str]:
    removed = _count(result["removed"], "row")
    if result["pairs"]:
        yield f"Removed {removed}, and wrote the other {result['pairs']:,} to {result['out']}. Nothing was charged."
    else:
        yield f"Recorded the erasure in {result['out']}, so later runs leave that person out. Nothing was charged."
        yield "Their rows cannot be taken out of this output. Make it again from the private data."
    for name, title in (
        ("held_by", "These hold that person, and can no longer be used or served, so delete each"),
        ("may_be_held_by", "These may hold them, and are refused too"),
    ):
        if result[name]:
            yield f"{title}:"
            yield from (f"  {one['kind']:<8}{one['out']}" for one in result[name])
    yield "PrivRay cannot list copies, or anything that the ledger did not sign."


def _synth(result: Result) -> Iterator[str]:
    yield f"Made {result['pairs']:,} pairs from {result['prompts']:,} prompts in {result['out']}."
    yield from (f"  Dropped {count:,} because {reason}." for reason, count in result["dropped"].items())
    yield f"Report:     {result['report']}"
    yield from _guarantee(result)


def _agreement(result: Result) -> Iterator[str]:
    if "thumbs" in result:
        low, high = result["reward_auc_interval"]
        yield f"  reward AUC {result['reward_auc']:.1%} (95% interval {low:.1%} to {high:.1%}; always up gets 50%)"
        return
    low, high = result["reward_accuracy_interval"]
    yield f"  reward accuracy {result['reward_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"
    bounds = result["reward_margin_interval"]
    interval = f" (95% interval {bounds[0]:.3f} to {bounds[1]:.3f})" if bounds else ""
    yield f"  reward margin   {result['reward_margin']:.3f}{interval}"


def _align(result: Result) -> Iterator[str]:
    yield f"Model:      {result['model']} ({result['mechanism']}, {result['steps']:,} steps)"
    yield f"Report:     {result['report']}"
    if validation := result["validation"]:
        facts, basis = Facts.of_result(result), ""
        if facts.synthesis:
            basis = ", with synthetic votes"
        elif facts.signal:
            basis = ", with the private reward's votes and not people's"
        elif result["unit"] != "none":
            basis = ", estimated from released votes"
        what = "thumbs" if "thumbs" in validation else "pairs"
        yield f"On {validation[what]:,} held-out {what}{basis}:"
        yield from _agreement(validation)
    if kept := [one for one in result.get("rounds", ()) if one["is_kept"]]:
        last = kept[-1]
        yield (
            f"Rounds:     {len(kept)} kept. It is {last['kl']:.1f} nats from its base, with {last['length_ratio']:.0%} "
            f"of the length and {last['variety_ratio']:.0%} of the variety."
        )
    if found := result.get("verdict"):
        outcome = found["outcome"] if result.get("ok", True) else f"FAILED, {found['outcome']}"
        yield f"Verdict:    {outcome}: {found['reason']}."
        yield f"Next:       {found['advice']}"
    yield from _guarantee(result)


def _export(result: Result) -> Iterator[str]:
    yield f"Model:      {result['model']}, from {result['parent']}, at no new cost"
    yield f"To share:   hf upload OWNER/NAME {shlex.quote(result['model'])}"
    yield from _guarantee(result)


def _findings(command: str, result: Result) -> Iterator[str]:
    if "conclusion" in result:
        yield from (result["conclusion"], "")
    for table in (table for table in tables(command, result) if not table.is_detail):
        rows = [[harmless(cell, one_line=True) for cell in row] for row in filter(None, [table.headings, *table.rows])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield f"{table.title}:"
        yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        if table.note:
            yield f"  {table.note}"
    if "dry_run" not in result:
        yield "Ranges are 95% intervals."
    yield from (f"Report: {result[key]}" for key in ("report", "owner_report") if key in result)
    if "shareable_page" in result:
        yield f"To share: {result['shareable_page']}"
    if "saved" in result:
        if command != "bias" and result.get("votes", "true") in ("true", "none"):
            yield "Figures from true votes are not private and were not charged: they are for the data's owner."
        yield f"Saved in the owner's folder: {result['saved']}"


def _verify(result: Result) -> Iterator[str]:
    if not result["ok"]:
        yield "FAILED: this folder does not match its receipt."
        yield from (f"  - {problem}" for problem in result["problems"])
        return
    yield f"OK: the receipt's ε follows from its parameters, and all {result['files_checked']} files are unchanged."
    reason = result["charge_unchecked_because"]
    yield f"The charge was NOT checked: {reason}." if reason else "The ledger holds the charge."
    if result["signature_checked"]:
        yield f"The signature is valid, and is by {result['signature']['public_key']}."
    elif result["signature"]:
        yield "Who signed the receipt was NOT checked: give --public-key."
    else:
        yield "The receipt is NOT signed, so someone who changed both it and the files would not be caught."
    yield from _room(result, "more like this one")
    yield from _guarantee(result)


def _room(result: Result, which: str) -> Iterator[str]:
    if (left := result.get("runs_left")) is not None:
        yield f"The account has room for {f'{left:,}' if left else 'no'} {which}."


def _sign_off(result: Result) -> Iterator[str]:
    yield f"Wrote {result['out']}. It prints on one page."
    if not result["ok"]:
        yield "FAILED, and the page says not to sign:"
        yield from (f"  - {problem}" for problem in result["problems"])
    elif result["total"]:
        yield f"Counting all that was paid for on this data, the guarantee is {_cost(result['total'])}."
    else:
        yield "This is NOT PRIVATE, and the page says so."


def _standing(account: Result) -> str:
    spent = _cost({"unit": account["unit"], "epsilon": account["spent_epsilon"], "delta": account["spent_delta"]})
    cap = account["cap_epsilon"] and f"of a cap of ε = {account['cap_epsilon']:g}, δ = {account['cap_delta']:g}"
    exposed = "; ALSO USED WITHOUT PRIVACY" if any(total["epsilon"] is None for total in account["totals"]) else ""
    if renyi := account["renyi"]:
        share = renyi["used"] / renyi["budget"]
        return f"{account['name']}: used {share:.1%} of the Rényi budget {cap} ({account['unit']})"
    return f"{account['name']}: spent {spent} {cap or 'with no cap'}{exposed}"


def _account(result: Result) -> Iterator[str]:
    yield _standing(result)
    if result["purpose"]:
        yield f"Purpose: {result['purpose']}"
    yield from _room(result, "more like the latest run")
    if len(result["totals"]) > 1:
        yield f"  by unit: {'; '.join(map(_cost, result['totals']))}"
    for charge in result["charges"]:
        yield "  " + "  ".join(
            [
                *(charge[key] for key in ("created", "id", "state", "mechanism")),
                "adds nothing" if charge["extends"] else _cost(charge),
                charge["out"],
            ]
        )


def _accounts(result: Result) -> Iterator[str]:
    yield from [_standing(account) for account in result["accounts"]] or ["The ledger has no accounts."]


def _history(result: Result) -> Iterator[str]:
    if result["out"]:
        yield f"Wrote {len(result['events']):,} events to {result['out']}."
        return
    for event in result["events"]:
        amount = event["unit"] and _cost(event | {name: float(event[name]) for name in ("epsilon", "delta")})
        amount = "NOT PRIVATE" if event["unit"] == "none" else "free" if event["epsilon"] == "0" else amount
        words = [event["time"], event["event"], event["account"], event["charge"], amount, event["detail"]]
        yield "  ".join(filter(None, words)) + f"  (by {event['actor']})"
    if not result["events"]:
        yield "Nothing has happened yet."


def _token(token: Result) -> Iterator[str]:
    accounts = f" on {', '.join(token['accounts'])}" if token["accounts"] else ""
    yield f"{token['name']}: {token['role']}{accounts}" + (f"; revoked {token['revoked']}" if token["revoked"] else "")
    if "token" in token:
        yield from ("Keep this now, as it cannot be shown again:", token["token"])


def _tokens(result: Result) -> Iterator[str]:
    yield from [line for token in result["tokens"] for line in _token(token)] or ["The ledger has no tokens."]


def _serve(result: Result) -> Iterator[str]:
    yield f"Serving at {result['url']}" + (", until Ctrl-C" if result["in_this_process"] else "")
    for model in result["models"]:
        yield f"  model {model['id']}: {model['guarantee']}, on {model['engine']}"
    if result["budget"]:
        yield f"  the budget service: give jobs --ledger {result['url']}"
    if result["admin_token"]:
        yield from ("The first admin token, which cannot be shown again:", result["admin_token"])


def _steps(result: Result) -> Iterator[str]:
    for step in result["steps"]:
        yield f"{step['name']}:"
        yield from textwrap.indent(describe(step["command"], step), "  ").split("\n")


def _check(result: Result) -> Iterator[str]:
    for step in result["steps"]:
        needs = (
            step["workers"]
            and f": up to {_count(step['workers'], 'worker')}, of about {step['bytes_each'] / 2**30:.1f} GiB"
        )
        yield f"{step['name']} can run{needs or ''}."
    if gpus := result.get("assumed_gpus"):
        yield f"No cluster was named, so this assumes {_count(gpus, 'GPU')} of 80 GiB. Add --address to check the rest."
    yield "Nothing was run or spent."


def _job(job: Result) -> Iterator[str]:
    code = "" if job["exit_code"] is None else f" (exit code {job['exit_code']})"
    yield f"{job['job']}  {job['started']}  {job['status']}{code}  {job['name']}"
    if job.get("result"):
        yield from describe(job["result"]["command"], job["result"]).split("\n")
    elif "result" in job and job["status"] == "failed":
        yield from job["message"].split("\n")


def _jobs(result: Result) -> Iterator[str]:
    yield from [line for job in result["jobs"] for line in _job(job)] or ["The cluster has no PrivRay jobs."]


_DESCRIBERS: dict[str, Callable[[Result], Iterator[str]]] = {
    "inspect": _inspect,
    "scrub": _scrub,
    "federate coordinator": _coordinator,
    "federate silo": _silo,
    "plan": _plan,
    "release": _release,
    "forget": _forget,
    "align": _align,
    "fit-reward": _align,
    "export": _export,
    "seal": _export,
    "synth": _synth,
    **{command: partial(_findings, command) for command in TABLES},
    "verify": _verify,
    "sign-off": _sign_off,
    "budget create": _account,
    "budget show": _account,
    "budget cancel": _account,
    "budget list": _accounts,
    "budget history": _history,
    "budget key": lambda result: iter([result["public_key"]]),
    "token create": _token,
    "token list": _tokens,
    "token revoke": _token,
    "serve": _serve,
    "steps": _steps,
    "check": _check,
    "jobs list": _jobs,
    "jobs status": _job,
    "jobs stop": _job,
    "jobs logs": lambda result: iter(result["logs"].rstrip().split("\n")),
}
