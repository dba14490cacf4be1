"""The `privray` command: parse, call one workflow, print, and map errors to exit codes."""

import argparse
import io
import json
import sys
from functools import reduce
from typing import Any, Literal, NoReturn, get_args, get_origin

import privray
from privray.cli import printing
from privray.runtime.cluster import silence_telemetry
from privray.runtime.console import harmless
from privray.runtime.errors import InputError, PrivRayError, first_line
from privray.workflows import evidence_options as evidence
from privray.workflows import federate_options as federate
from privray.workflows import options

# Command: its options, the one that is given without a flag, and what it does.
_COMMANDS: dict[str, tuple[type[options.Options], str | None, str]] = {
    "inspect": (
        options.InspectOptions,
        "data",
        "show how a preference file reads, and what its text gives away",
    ),
    "scrub": (options.ScrubOptions, "data", "remove duplicates, and replace personal details"),
    "plan": (options.PlanOptions, None, "show what an ε buys, and advise on the method; spends nothing"),
    "release": (options.ReleaseOptions, "data", "randomize the votes, extend a release, or derive a smaller ε"),
    "forget": (options.ForgetOptions, "release", "leave an annotator out of a release, and list what holds them"),
    "align": (options.AlignOptions, "data", "train a model on preferences, privately"),
    "synth": (options.SynthOptions, "data", "make private synthetic pairs, to share and train on for free"),
    "evaluate": (evidence.EvaluateOptions, "run", "measure agreement, drift and win rate on held-out pairs"),
    "sweep": (evidence.SweepOptions, "data", "train over methods, ε and settings, and draw what privacy costs"),
    "audit votes": (evidence.VoteAuditOptions, "target", "measure memorized votes, and bound ε from below"),
    "audit membership": (evidence.MembershipAuditOptions, "target", "try to tell training pairs from others"),
    "audit instances": (evidence.InstanceAuditOptions, "data", "estimate what single records leak under DP-SGD"),
    "bias": (evidence.BiasOptions, "models", "compare models on benchmarks of social bias"),
    "verify": (options.VerifyOptions, "folder", "check a receipt's ε, files and charge"),
    "serve": (options.ServeOptions, "runs", "serve models, the budget service and its dashboard"),
    "submit": (options.SubmitOptions, "spec", "run a job spec, here or on a cluster"),
    "federate coordinator": (federate.CoordinatorOptions, None, "average the silos' adapters, and publish the model"),
    "federate silo": (federate.SiloOptions, "data", "train on this silo's data, for a coordinator"),
    "jobs list": (options.JobsOptions, None, "list the cluster's PrivRay jobs"),
    "jobs status": (options.JobOptions, "job", "show a job's state, and its result or error"),
    "jobs logs": (options.LogOptions, "job", "show a job's log"),
    "jobs stop": (options.JobOptions, "job", "stop a job; submitting it again goes on from there"),
    "budget create": (options.NewAccountOptions, "name", "open an account with a cap"),
    "budget show": (options.AccountOptions, "name", "show an account's spending and charges"),
    "budget list": (options.LedgerOptions, None, "list the accounts"),
    "budget cancel": (options.ChargeOptions, "charge", "free a reservation that was never committed"),
    "budget history": (options.HistoryOptions, None, "show or export all that has happened to the ledger"),
    "budget key": (options.LedgerOptions, None, "print the public key that checks this ledger's receipts"),
    "token create": (options.NewTokenOptions, "name", "make a token, and show it once"),
    "token list": (options.LedgerOptions, None, "list the tokens"),
    "token revoke": (options.TokenOptions, "name", "refuse a token from now on"),
}
_GROUPS = {
    "audit": "measure what still leaks; nothing is charged",
    "federate": "align one model on data that stays in its silos",
    "jobs": "watch and stop jobs on a cluster",
    "budget": "open accounts, and see what they have spent",
    "token": "make and revoke the tokens that open `privray serve`",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _parser() -> _Parser:
    parser = _Parser(prog="privray", description=privray.__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"privray {privray.__version__}")
    groups = {"": parser.add_subparsers(metavar="COMMAND", required=True)}
    for command, (model, positional, purpose) in _COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if group not in groups:
            holder = groups[""].add_parser(group, help=_GROUPS[group])
            groups[group] = holder.add_subparsers(metavar="ACTION", required=True)
        sub = groups[group].add_parser(
            name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        for key, field in sorted(model.model_fields.items(), key=lambda item: not item[1].is_required()):
            _add_option(sub, key, field, key == positional)
        sub.add_argument("--json", action="store_true", help="print one JSON object on stdout")
    return parser


def _add_option(parser: argparse.ArgumentParser, key: str, field: Any, positional: bool) -> None:
    """Values stay strings here: the options' own types check them, as they do for specs and Python."""
    kinds = (field.annotation, *get_args(field.annotation))
    shown = not field.is_required() and field.default not in (None, False, [])
    settings: dict[str, Any] = {"help": field.description + (f" (default: {field.default})" if shown else "")}
    if bool in kinds:
        settings["action"] = argparse.BooleanOptionalAction if field.default is None else "store_true"
    elif choices := next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None):
        settings["metavar"] = "|".join(choices)
    elif get_origin(field.annotation) is list:
        settings |= {"nargs": "+" if field.is_required() else "*"} if positional else {"action": "append"}
    if positional:
        parser.add_argument(key, metavar=key.upper(), **settings)
    else:
        parser.add_argument(options.flag(key), required=field.is_required(), **settings)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    silence_telemetry()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show "ε" must not turn finished, paid-for work into a crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        values = vars(_parser().parse_args([word for word in argv if word != "--json"]))
        command = values.pop("command")
        _COMMANDS[command][0].parse(**values)
        workflow: Any = reduce(getattr, command.split(), privray)
        result = workflow(**values)
    except PrivRayError as error:
        return _fail(str(error), error.exit_code, argv)
    except OSError as error:
        return _fail(first_line(error), 1, argv)
    except _store_errors() as error:
        return _fail(f"the object store failed: {first_line(error)}", 1, argv)
    except KeyboardInterrupt:
        return _fail("interrupted", 1, argv)
    shown = json.dumps(result) if "--json" in argv else printing.describe(result.get("command", command), result)
    print(shown, flush=True)
    if result.get("in_this_process"):
        from privray.serving.deploying import wait_until_stopped

        wait_until_stopped()
    return 0 if result.get("ok", True) else 1


def _store_errors() -> type[Exception]:
    from botocore.exceptions import BotoCoreError

    return BotoCoreError


def _fail(message: str, exit_code: int, argv: list[str]) -> int:
    print(f"privray: error: {harmless(message, one_line=True)}", file=sys.stderr)
    if "--json" in argv:
        print(json.dumps({"error": message, "exit_code": exit_code}))
    return exit_code
