"""The public half of `privray synth`: from paid rewards and public prompts to sealed pairs."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import inherited_limits, inherited_receipts
from privray.artifacts.publishing import seal, signer_after
from privray.artifacts.rewards import LinearRewards, PaidRewards
from privray.artifacts.specs import write_spec
from privray.data.files.sources import absolute
from privray.data.pair_files import PAIRS
from privray.data.prompts import Prompts
from privray.generation.protocols import Generator, ResponseSettings, choose_engine
from privray.models.source import find_model
from privray.privacy.facts import Facts
from privray.privacy.receipt import Receipt, read_receipt
from privray.reports.pages import write_synthesis_pages
from privray.reward.linear import Rewards
from privray.runtime.capacity import find_capacity
from privray.runtime.console import say, warn
from privray.runtime.errors import InputError, PrivRayError
from privray.runtime.locations import is_url, remove_folder
from privray.runtime.placement import LARGE_SCORER, Pool, size_pools
from privray.runtime.storage import staged
from privray.synthesis.output import ShardStore, filter_pairs, write_synthetic_pairs
from privray.synthesis.pools import make_pairs, stream
from privray.workflows.options import flag
from privray.workflows.synth.options import SynthOptions

_SETTINGS = {"candidates", "max_new_tokens", "temperature", "gap_quantile", "seed"}


@dataclass(frozen=True)
class Generation:
    """A job that is known to be able to run. `options` has its defaults filled in."""

    options: SynthOptions
    prompts: Prompts
    generator: Generator
    inherited: list[Receipt]
    pools: tuple[Pool, Pool]

    @staticmethod
    def check(options: SynthOptions, prompts: Prompts) -> "Generation":
        sampling = ResponseSettings(options.candidates, options.max_new_tokens or 0, options.temperature)
        remote = is_url(options.generator)
        local_only, remote_only = ("revision", "engine", "tensor_parallel"), ("generator_model",)
        if unusable := options.given(*(local_only if remote else remote_only)):
            raise InputError(f"{flag(unusable[0])} is {'not' if remote else 'only'} for a --generator that is a URL")
        sizes = (options.min_actors, options.max_actors, options.tensor_parallel)
        generator: Generator
        # Each engine's imports take seconds, so only the one that is needed is loaded.
        if remote:
            from privray.generation.remote import RemoteGenerator

            generator, inherited = RemoteGenerator.check(options.generator, options.generator_model, sampling), []
            if generator.sampling.temperature != options.temperature:
                if options.given("temperature"):
                    raise InputError("--generator takes no temperature but 1; leave out --temperature")
                warn("--generator takes no temperature but 1, so it samples at that.")
        else:
            # What can be refused without the weights is refused before they are downloaded.
            size_pools(find_capacity(), choose_engine(options.engine, options.tensor_parallel), *sizes)
            source = find_model(options.generator, options.revision)
            inherited = inherited_receipts(source)
            require_nobody_forgotten(f"model {source.name}", inherited, options.ledger)

            from privray.generation.local import LocalGenerator, engine_for

            engine = engine_for(source, options.engine, options.tensor_parallel)
            generator = LocalGenerator.of(source, engine, sampling, options.tensor_parallel)
            generator.require_usable(prompts.shortest)
        fixed = {"generator": generator.name, "generator_model" if remote else "revision": generator.revision}
        options = options.model_copy(update=fixed | generator.sampling._asdict())
        return Generation(options, prompts, generator, inherited, size_pools(find_capacity(), generator.engine, *sizes))

    def describe(self, data: str, stage: Path, receipt: Receipt) -> None:
        """Write the job's config, and the plan of its shards."""
        write_spec(stage, "synth", self.options.model_copy(update={"prompts": absolute(self.options.prompts)}), data)
        ShardStore.create(stage, len(self.prompts), self.inputs)

    @property
    def inputs(self) -> dict[str, str]:
        return {"prompts": self.prompts.digest, "generator": self.generator.revision}

    def run(self, out: Path, rewards: PaidRewards) -> None:
        """Do the shards that `out` lacks, and finish it."""
        store, prompts = ShardStore(out), self.prompts
        elsewhere = f"`privray synth {rewards.folder} --out NEW_FOLDER …` starts again with other settings, also free"
        if changed := store.changed(self.inputs):
            raise InputError(f"{flag(changed[0])} has changed since the job in {out} began. {elsewhere}")
        shards, left = store.remaining(prompts, self.options.seed)
        pools, sizes = self.pools, (self.options.min_actors, self.options.max_actors, self.options.tensor_parallel)
        if rewards.weight_bytes > LARGE_SCORER:
            pools = size_pools(find_capacity(), self.generator.engine, *sizes, rewards.weight_bytes)
        least, most = pools[0].least, pools[0].most
        actors = f"{least} to {most}" if most > least else least
        say(f"Generating responses to {left:,} prompts, with {actors} generator(s) on {self.generator.engine}.")
        scorer = partial(rewards.scorer(self.options.seed), may_use_gpu=pools[1].gpus > 0)
        rank = partial(make_pairs, drop_cut_off=self.options.drop_cut_off)
        try:
            with tqdm(total=len(prompts), initial=len(prompts) - left, unit="prompt", mininterval=2) as progress:
                for work in stream(shards, self.generator, scorer, pools, rank):
                    store.add(work)
                    progress.update(len(work.outcomes))
        except PrivRayError as error:
            raise PrivRayError(f"{error}. Repeat the command to go on, at no new cost. {elsewhere}") from error
        self._finish(out, store, rewards, elsewhere)

    def _finish(self, out: Path, store: ShardStore, rewards: PaidRewards, elsewhere: str) -> None:
        """The receipt comes last, as it marks the job finished."""
        summary, metrics = filter_pairs(store, self.options.gap_quantile), store.metrics()
        if not summary.kept.any():
            reasons = "; ".join(f"{count} because {reason}" for reason, count in summary.dropped.items())
            raise PrivRayError(f"no prompt gave a pair: dropped {reasons}. {elsewhere}")
        remove_folder(out / PAIRS)
        with staged(out / PAIRS) as stage:
            write_synthetic_pairs(store, summary, stage)
        (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))
        if cut_off := int(summary.measures["has_cut_off"][summary.kept].sum()):
            warn(f"{cut_off:,} pairs hold a response that was cut off; raise --max-new-tokens, or add --drop-cut-off.")
        synthesis = {
            "generator": {"name": self.generator.name, "revision": self.generator.revision},
            "engine": self.generator.engine,
            **self.options.model_dump(include=_SETTINGS),
            "prompts": len(self.prompts),
            "dropped": summary.dropped,
            "pairs_with_cut_off": cut_off,
        }
        begun, source = read_receipt(out), getattr(self.generator, "source", None)
        finished = {
            "not_protected": begun.not_protected + inherited_limits(self.inherited, "generator", source),
            "parents": begun.parents + self.inherited,
        }
        facts = begun.facts | Facts(pairs=int(summary.kept.sum()), synthesis=synthesis)
        receipt = begun.with_facts(facts).model_copy(update=finished).with_totals()
        write_synthesis_pages(out, receipt, Rewards.load(out) if isinstance(rewards, LinearRewards) else None, summary)
        seal(out, receipt, signer_after(out, self.options.ledger, out))
