"""A sweep's options as the commands that it runs, and what each of those costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from privray.methods import DPPREFSYN, METHODS, PRIVDPO, Votes, names, taking
from privray.runtime.errors import InputError
from privray.workflows.align.options import AlignOptions, TrainingOptions
from privray.workflows.measuring.options import RewardOptions
from privray.workflows.options import SpendingOptions, flag
from privray.workflows.release.options import ReleaseOptions
from privray.workflows.sweep.options import RANDOM_REWARD, SweepOptions
from privray.workflows.synth.options import SynthOptions

ON_RELEASES, ON_PREDICTIONS, ON_SETS = names(Votes.RELEASED), names(Votes.PREDICTED), (DPPREFSYN.name, RANDOM_REWARD)
_UNPROTECTED = names(Votes.UNPROTECTED)
_SYNTH = {*RewardOptions.model_fields, "prompts", "allow_shared_prompts", "generator", "candidates", "max_prompts"}
# Options that only some methods take.
_ONLY_FOR: dict[str, Sequence[str]] = {
    **{name: taking(name) for name in TrainingOptions.model_fields if taking(name)},
    **dict.fromkeys(_SYNTH, (DPPREFSYN.name,)),
    **{name: (DPPREFSYN.name, *taking(name)) for name in ("encoder", "prior")},
    "losses": taking("loss"),
    "validation_pairs": (*ON_RELEASES, *ON_PREDICTIONS, *ON_SETS, *_UNPROTECTED),
    "fresh_coins": (*ON_RELEASES, *ON_PREDICTIONS, DPPREFSYN.name),
}


@dataclass(frozen=True)
class Run:
    """`point` is its place in the grid, and `source` the release or set that it trains on, if any."""

    options: AlignOptions
    point: dict[str, Any]
    source: str | None


class Grid:
    """`sources` come in an order in which each finds what it is derived from."""

    def __init__(self, options: SweepOptions, data: list[str], out: Path, *, is_released: bool) -> None:
        self._options, self._data, self._out, self._is_released = options, data, out, is_released
        methods, self._epsilons = self._axis("methods", "method"), self._axis("epsilons", "epsilon")
        self._require_suitable(methods)
        self._epsilons.sort(reverse=True)
        self.sources: dict[str, ReleaseOptions | SynthOptions] = {}
        self.runs = [
            self._run(method, loss, epsilon, rate, beta, seed)
            for method in methods
            for loss in (self._axis("losses", "loss") if method in _ONLY_FOR["losses"] else [None])
            for epsilon in ([None] if method in (*_UNPROTECTED, RANDOM_REWARD) else self._epsilons)
            for rate, beta, seed in product(*(self._axis(f"{n}s", n) for n in ("learning_rate", "beta", "seed")))
        ]

    def paying_jobs(self) -> list[SpendingOptions]:
        """List the jobs that read the private data."""
        jobs = (*self.sources.values(), *(run.options for run in self.runs))
        return [job for job in jobs if job.data == self._data and not self._is_released]

    def _axis(self, several: str, one: str) -> list[Any]:
        if len(self._options.given(several, one)) == 2:
            raise InputError(f"give {flag(several)} or {flag(one)}, not both")
        return list(getattr(self._options, several)) or [getattr(self._options, one)]

    def _require_suitable(self, methods: list[str]) -> None:
        for name in self._options.given(*_ONLY_FOR):
            if not set(methods) & set(_ONLY_FOR[name]):
                raise InputError(f"{flag(name)} is for {' and '.join(_ONLY_FOR[name])}, which --methods lacks")
        if (self._epsilons == [None]) != (set(methods) <= set(_UNPROTECTED)):
            raise InputError("--epsilons is required, except with dpo alone, which takes none")
        if set(methods) & set(ON_SETS) and not (self._options.prompts and DPPREFSYN.name in methods):
            raise InputError("dpprefsyn needs --prompts, and random-reward needs dpprefsyn")
        if self._is_released and (self._options.fresh_coins or set(methods) - set(ON_RELEASES)):
            raise InputError("a release can be swept with privdpo and rr only, and without --fresh-coins")

    def _given(self, *names: str) -> dict[str, Any]:
        return self._options.model_dump(include={*self._options.given(*names), "ledger"})

    def _private(self, epsilon: float | None) -> dict[str, Any]:
        return {"data": self._data, "epsilon": epsilon, **self._given(*self._options.private_only(), "account")}

    def _place(self, folder: str, **parts: Any) -> str:
        words = (
            value if name == "_" else f"{name}{value!r}".removesuffix(".0")
            for name, value in parts.items()
            if value is not None
        )
        return str(self._out / folder / "-".join(words))

    def _release(self, epsilon: float, draw: int | None) -> str:
        """Each is derived from the one just above it, so the chain costs its largest ε."""
        out, place = self._place("releases", eps=epsilon, seed=draw), self._epsilons.index(epsilon)
        above = {"data": self._release(self._epsilons[place - 1], draw), "epsilon": epsilon} if place else None
        values = self._given() | (above or self._private(epsilon))
        self.sources[out] = ReleaseOptions.parse(**values, out=out, resume=True)
        return out

    def _predicted(self, method: str, epsilon: float, draw: int | None) -> str:
        """Add a release of predicted votes. None can be derived from another, so each ε is paid in full."""
        out = self._place("releases", _=method, eps=epsilon, seed=draw)
        values = self._given(*METHODS[method].own_options) | self._private(epsilon)
        self.sources[out] = ReleaseOptions.parse(**values, method=method, out=out, resume=True)
        return out

    def _set(self, epsilon: float | None, draw: int | None) -> str:
        """Add a synthetic set to the sources. With no ε, it is the control's."""
        out = self._place("sets", _=None if epsilon else RANDOM_REWARD, eps=epsilon, seed=draw)
        values = {"generator": self._options.model, **self._given(*_SYNTH, "delta", "max_new_tokens")}
        if epsilon:
            values |= self._private(epsilon)
        else:
            values |= {"data": self._set(self._epsilons[0], draw), "random_reward": True}
        self.sources[out] = SynthOptions.parse(**values, seed=draw or 0, out=out, resume=True)
        return out

    def _run(
        self, method: str, loss: str | None, epsilon: Any, rate: float | None, beta: float | None, seed: int
    ) -> Run:
        beta = beta or self._options.with_objective().beta
        arm, draw = "-".join(filter(None, [method, loss])), seed if self._options.fresh_coins else None
        source = None
        if method in ON_RELEASES:
            source = self._release(epsilon, draw)
        elif method in ON_PREDICTIONS:
            source = self._predicted(method, epsilon, draw)
        elif method in ON_SETS:
            source = self._set(epsilon, draw)
        shared = [name for name in TrainingOptions.model_fields if method in _ONLY_FOR.get(name, [method])]
        shared += ["encoder", "prior"] if METHODS.get(method, DPPREFSYN).correction and not loss else []
        values = self._given(*shared, "checkpoint_every", "report_to") | (
            {"data": source} if source else self._private(epsilon)
        )
        if method in ON_SETS:
            values.pop("delta", None)
        values |= {"method": PRIVDPO.name if method in ON_SETS else method, "loss": loss, "seed": seed}
        out = self._place("runs", _=arm, eps=epsilon, lr=rate, beta=beta, seed=seed)
        options = AlignOptions.parse(
            **values | {"learning_rate": rate, "beta": beta}, model=self._options.model, out=out, resume=True
        )
        point = {"method": arm, "epsilon": epsilon, "learning_rate": rate, "beta": beta, "seed": seed}
        return Run(options, point, source)
