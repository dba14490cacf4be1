"""What a command is, and a row for each that a workflow carries out. `api.commands` adds those that drive jobs."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from pydantic.fields import FieldInfo

from privray.runtime.process import spin_briefly
from privray.workflows import options, results
from privray.workflows.align.options import AlignOptions, FitRewardOptions
from privray.workflows.audit import options as audit
from privray.workflows.choices import called_as
from privray.workflows.command_options import (
    AccountOptions,
    BiasOptions,
    ChargeOptions,
    ExportOptions,
    HistoryOptions,
    InspectOptions,
    NewAccountOptions,
    NewTokenOptions,
    ScrubOptions,
    SealOptions,
    SignOffOptions,
    TokenOptions,
    VerifyOptions,
)
from privray.workflows.federate.options import CoordinatorOptions, SiloOptions
from privray.workflows.measuring.options import EvaluateOptions
from privray.workflows.plan.options import PlanOptions
from privray.workflows.release.options import ForgetOptions, ReleaseOptions
from privray.workflows.sweep.options import SweepOptions
from privray.workflows.synth.options import SynthOptions

# These take a data set or a list of rows too.
DATA_OPTIONS = ("data", "target", "held_out")


@dataclass(frozen=True)
class Command:
    name: str
    options: type[options.Options]
    # The function from its options to its result. It is named, not imported, so that `--help` stays quick.
    function: str
    result: Any
    # The option that is given by position.
    first: str | None
    purpose: str
    # What a Python caller should know besides.
    notes: str = ""
    in_specs: bool = False
    # It may run the training loop in its own process.
    trains: bool = False

    def fields(self) -> dict[str, FieldInfo]:
        """List its options, with the first and the required ones in front."""
        fields = (item for item in self.options.model_fields.items() if item[0] not in self.options.lacks)
        return dict(sorted(fields, key=lambda item: (item[0] != self.first, not item[1].is_required())))

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        """The one way in, for the command line, Python and a job's steps."""
        spin_briefly()
        from privray.workflows.datasets import spooled
        from privray.workflows.system_errors import explained

        lacks_resume = "resume" in self.options.model_fields and not values.get("resume")
        with (
            explained(values.get("out"), needs_resume=lacks_resume),
            called_as(self.name, self.first, values),
            spooled(values, DATA_OPTIONS) as values,
        ):
            parsed = self.options.parse(**values)
            return resolve_name(self.function)(parsed)


def by_name(*commands: Command) -> dict[str, Command]:
    return {command.name: command for command in commands}


_FOR_THE_OWNER = "Figures from true votes are not private and are not charged: they go to the owner's folder only."

WORKFLOWS = by_name(
    Command(
        "inspect", InspectOptions, "privray.workflows.inspect:run", results.InspectResult, "data",
        "show how a preference file reads, and what its text gives away",
        "The counts and samples come from true votes: they are for the owner's eyes. Nothing is charged.",
        in_specs=True,
    ),
    Command(
        "scrub", ScrubOptions, "privray.workflows.scrub:run", results.ScrubResult, "data",
        "remove duplicates, and replace personal details",
        "`out` is as private as `data`, and is charged to the same account. Nothing is charged now.",
    ),
    Command(
        "plan", PlanOptions, "privray.workflows.plan.workflow:run", results.PlanResult, "data",
        "show what an ε buys, and advise on the method; spends nothing",
        "Gives the noise that `method` needs for `rows` rows at `epsilon`, as `align` would set it. With `data`, that "
        f"is for the first of `epsilons`, `forecast` has the agreement to expect at each, and `decision` the advice "
        f"and its command. {_FOR_THE_OWNER} "
        "With `model`, `memory` estimates which ways of training fit, and with `rows` too, what they would take. "
        "Neither needs an ε.",
        in_specs=True,
    ),
    Command(
        "release", ReleaseOptions, "privray.workflows.release.workflow:run", results.ReleaseResult, "data",
        "randomize the votes, extend a release, or derive a smaller ε",
        "The text is published. Rows that were released before keep their released votes, so only a first release "
        "is charged. Deriving a smaller ε from a release is free too.",
        in_specs=True,
    ),
    Command(
        "forget", ForgetOptions, "privray.workflows.release.forget:run", results.ForgetResult, "release",
        "leave an annotator out of a release, and list what holds them",
        "Nothing is charged, though a central release uses one of its editions. "
        "Later runs leave these people out, and what holds them is refused.",
    ),
    Command(
        "align", AlignOptions, "privray.workflows.align.workflow:run", results.AlignResult, "data",
        "train a model on preferences, privately",
        "Leaves a model, a receipt and a report in `out`. Private data is charged, unless its votes were "
        "released before. `ok` is false if the model is damaged, or could learn nothing. "
        "`model` may also be a transformers or peft model in memory, which is left as it is.",
        in_specs=True, trains=True,
    ),
    Command(
        "fit-reward", FitRewardOptions, "privray.workflows.align.workflow:run", results.AlignResult, "data",
        "train a reward model on preferences, privately",
        "As `align`, but `out` gets a sequence classifier with one label: a `judge`, a scorer for `synth`, and a "
        "reward for online RL through `privray.rewards`.",
        in_specs=True, trains=True,
    ),
    Command(
        "export", ExportOptions, "privray.workflows.export:export", results.ExportResult, "run",
        "merge a run's adapter into a plain model, with a receipt and a model card",
        "Nothing is charged, and repeating the call changes nothing. `model` is the folder to serve or upload. "
        "`kept_in_bf16` is the share of the adapter's change that is left when those weights are loaded in bf16.",
        in_specs=True,
    ),
    Command(
        "seal", SealOptions, "privray.workflows.export:seal", results.SealResult, "model",
        "give a receipt to a model that was trained elsewhere on a release",
        "Nothing is charged. PrivRay did not see the training, so the receipt names whose word it rests on.",
    ),
    Command(
        "synth", SynthOptions, "privray.workflows.synth.workflow:run", results.SynthResult, "data",
        "make private synthetic pairs, to share and train on for free",
        "Private data is charged `epsilon`. Pairs from a folder that `synth` or `fit-reward` wrote are free.",
        in_specs=True,
    ),
    Command(
        "evaluate", EvaluateOptions, "privray.workflows.evaluate.workflow:run", results.EvaluateResult, "run",
        "compare runs on held-out pairs: agreement, drift and win rate",
        "`compared` sets the runs, their base and \"the longer wins\" side by side, and `differences` has paired "
        "intervals. The other keys are the first run's; a reward model has no drift. "
        "`conclusion` says in one sentence what they show. With no `judge`, one is fitted to the held-out votes. "
        f"Ties are left out. {_FOR_THE_OWNER}",
        in_specs=True,
    ),
    Command(
        "sweep", SweepOptions, "privray.workflows.sweep.workflow:run", results.SweepResult, "data",
        "train over methods, ε and settings, and draw what privacy costs",
        "Trains every combination into `out`. Repeating the call goes on from where it stopped, at no new cost.",
        in_specs=True,
    ),
    Command(
        "audit votes", audit.VoteAuditOptions, "privray.workflows.audit.votes:run", results.VoteAuditResult, "target",
        "measure memorized votes, and bound ε from below",
        f"`ok` is false if the canaries disprove the claimed ε. {_FOR_THE_OWNER}",
        in_specs=True,
    ),
    Command(
        "audit membership", audit.MembershipAuditOptions, "privray.workflows.audit.membership:run",
        results.MembershipAuditResult, "target",
        "try to tell training pairs from others",
        "Gives each attack's AUC, where 0.5 is chance, and its true-positive rate at low false-positive rates.",
        in_specs=True,
    ),
    Command(
        "audit instances", audit.InstanceAuditOptions, "privray.workflows.audit.instances:run",
        results.InstanceAuditResult, "data",
        "estimate what single records leak under DP-SGD",
        "Gives each followed record's Rényi divergence, beside the worst case. They are estimates, and no guarantee.",
        in_specs=True,
    ),
    Command(
        "bias", BiasOptions, "privray.workflows.bias:run", results.BiasResult, "models",
        "compare models on benchmarks of social bias",
        "Gives each benchmark's figures for each model, and their change from the first model's.",
        in_specs=True,
    ),
    Command(
        "verify", VerifyOptions, "privray.workflows.verify:run", results.VerifyResult, "folder",
        "check a receipt's ε, files and charge",
        "`ok` is true when `problems` is empty. `charge_checked` says whether the ledger vouched as well, and "
        "`signature_checked` whether the receipt is as it was signed, by `public_key` or else by the ledger at hand.",
        in_specs=True,
    ),
    Command(
        "sign-off", SignOffOptions, "privray.workflows.verify:write_sign_off", results.SignOffResult, "folder",
        "write one page for a privacy officer to sign",
        "It verifies the folder first. If `ok` is false, the page says not to sign. `best_guess` is how often someone "
        "who had even odds can be right, given the `total` of all that was paid for on its data. "
        "Both are None if that is not private.",
    ),
    Command(
        "federate coordinator", CoordinatorOptions, "privray.workflows.federate.coordinator:run",
        results.CoordinatorResult, None,
        "average the silos' adapters, and publish the model",
        "Returns when the model is in `out`. The first call prints each silo's token; repeating it goes on with those.",
    ),
    Command(
        "federate silo", SiloOptions, "privray.workflows.federate.silo:run", results.SiloResult, "data",
        "train on this silo's data, for a coordinator",
        "Returns when the last round has ended. Repeating the call rejoins, at no new cost.",
    ),
    Command(
        "budget create", NewAccountOptions, "privray.workflows.budget:create", results.Account, "name",
        "open an account with a cap", "The cap is final.",
    ),
    Command(
        "budget show", AccountOptions, "privray.workflows.budget:show", results.Account, "name",
        "show an account's spending and charges",
    ),
    Command(
        "budget list", options.LedgerOptions, "privray.workflows.budget:list_all", results.AccountList, None,
        "list the accounts",
    ),
    Command(
        "budget cancel", ChargeOptions, "privray.workflows.budget:cancel", results.Account, "charge",
        "free a reservation that was never committed", "A committed charge stays for good.",
    ),
    Command(
        "budget history", HistoryOptions, "privray.workflows.budget:history", results.History, None,
        "show or export all that has happened to the ledger", "The oldest event comes first.",
    ),
    Command(
        "budget key", options.LedgerOptions, "privray.workflows.budget:key", results.PublicKey, None,
        "print the public key that checks this ledger's receipts",
    ),
    Command(
        "token create", NewTokenOptions, "privray.workflows.budget:create_token", results.NewToken,
        "name", "make a token, and show it once", "Its secret is under `token`, and cannot be shown again.",
    ),
    Command(
        "token list", options.LedgerOptions, "privray.workflows.budget:list_tokens", results.TokenList, None,
        "list the tokens", "Revoked ones are listed too. No secret is.",
    ),
    Command(
        "token revoke", TokenOptions, "privray.workflows.budget:revoke_token", results.Token, "name",
        "refuse a token from now on",
    ),
)  # fmt: skip
