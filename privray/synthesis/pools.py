"""Stream shards of prompts through two pools of Ray actors: generators, then scorers."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from privray.data.pairs import Conversation
from privray.generation.generators import Generated, Generator, Writer
from privray.reward.linear import Scorer
from privray.runtime import shards
from privray.runtime.errors import PrivRayError, first_line
from privray.runtime.placement import Pool
from privray.synthesis.pairing import Pair, make_pairs


@dataclass(frozen=True)
class Work:
    """A shard on its way. `began` and `ended` are by the generator's clock."""

    number: int
    prompts: Iterable[Conversation]
    seed: int
    generated: Generated | None = None
    began: float = 0
    ended: float = 0
    outcomes: Sequence[Pair | str] = ()


def _generate(writer: Writer, work: Work) -> Work:
    began, prompts = time.time(), list(work.prompts)
    generated = writer.generate(prompts, work.seed)
    return replace(work, prompts=prompts, generated=generated, began=began, ended=time.time())


def _score(drop_cut_off: bool, model: Scorer, work: Work) -> Work:
    assert work.generated
    outcomes = make_pairs(model, list(work.prompts), work.generated.candidates, drop_cut_off)
    return replace(work, prompts=(), outcomes=outcomes)


def stream(
    work: Sequence[Work],
    generator: Generator,
    scorer: Callable[[], Scorer],
    pools: tuple[Pool, Pool],
    drop_cut_off: bool,
) -> Iterator[Work]:
    """Yield each shard with its outcomes, as soon as it is done."""
    generating = _stage("Generator", generator.start, _generate, pools[0])
    return shards.stream(work, generating, _stage("Scorer", scorer, partial(_score, drop_cut_off), pools[1]))


def _stage(name: str, start: Callable[[], Any], step: Callable[[Any, Work], Work], pool: Pool) -> shards.Stage:
    def explained(call: Callable[..., Any], *given: Any) -> Any:
        try:
            return call(*given)
        except Exception as error:
            # These stages see only public text, so any library's message may be shown.
            raise PrivRayError(f"a {name.lower()} stopped: {first_line(error)}") from None

    return shards.Stage(lambda: partial(explained, step, explained(start)), pool, name)
