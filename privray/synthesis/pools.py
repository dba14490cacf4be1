"""Stream shards of prompts through generators and then scorers, which pair the best response with the worst."""

import re
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from privray.data.pairs import Conversation
from privray.generation.protocols import Candidate, Generated, Generator, Writer
from privray.reward.linear import Scorer
from privray.runtime import shards
from privray.runtime.cluster import kept_logs
from privray.runtime.errors import PrivRayError, root_cause
from privray.runtime.placement import Pool
from privray.runtime.process import release_gpu_memory

TOO_LONG = "the prompt was too long for the generator"
EMPTY = "fewer than two candidates had any text"
IDENTICAL = "the candidates were identical"
CUT_OFF = "fewer than two candidates finished within --max-new-tokens"
NO_GAP = "the reward could not tell the candidates apart"
SMALL_GAP = "the reward gap was below --gap-quantile"

_LAST_SENTENCE_END = re.compile(r".*(?:[^\d\s][.!?][\"')\]]?(?=\s|$)|[。！？])", re.DOTALL)


class Pair(NamedTuple):
    prompt: Conversation
    chosen: str
    rejected: str
    cluster: int
    gap: float
    has_cut_off: bool


def usable(candidates: list[Candidate] | str | None, drop_cut_off: bool) -> list[Candidate] | str:
    """Give two or more different responses, or the reason why there are not so many.

    A model trained on cut-off text learns to stop in mid-sentence. So such a response is used only
    for want of finished ones, and only up to its last whole sentence if it has one.
    """
    if not isinstance(candidates, list):
        return candidates or TOO_LONG
    # A server may send half of a UTF-16 pair, which no file can hold.
    cleaned = [Candidate(text.encode(errors="ignore").decode().strip(), done) for text, done in candidates]
    if len(spoken := [candidate for candidate in cleaned if candidate.text]) < 2:
        return EMPTY
    if len({candidate.text for candidate in spoken}) < 2:
        return IDENTICAL
    texts = dict.fromkeys((text for text, finished in spoken if finished), True)
    if len(texts) < 2 and not drop_cut_off:
        for text, _ in spoken:
            whole = _LAST_SENTENCE_END.match(text)
            if text not in texts:
                texts.setdefault(whole[0] if whole and whole[0] not in texts else text, False)
    return [Candidate(*item) for item in texts.items()] if len(texts) > 1 else CUT_OFF


def make_pairs(
    model: Scorer,
    prompts: Sequence[Conversation],
    generated: Sequence[list[Candidate] | str | None],
    drop_cut_off: bool,
) -> list[Pair | str]:
    """For each prompt, its pair or the reason why it has none."""
    choices = [usable(candidates, drop_cut_off) for candidates in generated]
    flat = [(p, c.text) for p, own in zip(prompts, choices, strict=True) if isinstance(own, list) for c in own]
    scores, clusters = model.scores([prompt for prompt, _ in flat], [text for _, text in flat])
    outcomes: list[Pair | str] = []
    start = 0
    for prompt, own in zip(prompts, choices, strict=True):
        if isinstance(own, str):
            outcomes.append(own)
            continue
        rewards = scores[start : start + len(own)]
        best, worst, gap = own[rewards.argmax()], own[rewards.argmin()], float(np.ptp(rewards))
        pair = Pair(prompt, best.text, worst.text, int(clusters[start]), gap, not (best.finished and worst.finished))
        # Texts with the same tokens get rewards that differ by rounding alone.
        outcomes.append(pair if gap > 1e-5 else NO_GAP)
        start += len(own)
    return outcomes


@dataclass(frozen=True)
class Work:
    """A shard on its way. `began` and `ended` are by the generator's clock."""

    number: int
    prompts: Iterable[Conversation]
    seed: int
    generated: Generated | None = None
    began: float = 0
    ended: float = 0
    outcomes: Sequence[Any] = ()


# From a scorer, some prompts and their candidates, to an outcome for each prompt.
Rank = Callable[[Scorer, Sequence[Conversation], Sequence[list[Candidate] | str | None]], Sequence[Any]]


def _generate(writer: Writer, work: Work) -> Work:
    began, prompts = time.time(), list(work.prompts)
    generated = writer.generate(prompts, work.seed)
    return replace(work, prompts=prompts, generated=generated, began=began, ended=time.time())


def _score(rank: Rank, model: Scorer, work: Work) -> Work:
    assert work.generated
    return replace(work, prompts=(), outcomes=rank(model, list(work.prompts), work.generated.candidates))


def stream(
    work: Sequence[Work],
    generator: Generator,
    scorer: Callable[[], Scorer],
    pools: tuple[Pool, Pool] | None,
    rank: Rank,
) -> Iterator[Work]:
    """Yield each shard with its outcomes, as soon as it is done. With no pools, the stages take turns right here."""
    if pools is None:
        generated = list(map(partial(_generate, generator.start()), work))
        release_gpu_memory()
        return map(partial(_score, rank, scorer()), generated)
    generating = _stage("Generator", generator.start, _generate, pools[0])
    return _with_logs(shards.stream(work, generating, _stage("Scorer", scorer, partial(_score, rank), pools[1])))


def _with_logs(done: Iterator[Work]) -> Iterator[Work]:
    try:
        yield from done
    except PrivRayError as error:
        cause, _, details = str(error).partition("\n")
        raise PrivRayError(cause + kept_logs(details)) from None


def _stage(name: str, start: Callable[[], Any], step: Callable[[Any, Work], Work], pool: Pool) -> shards.Stage:
    def explained(call: Callable[..., Any], *given: Any) -> Any:
        try:
            return call(*given)
        except Exception as error:
            # These stages see only public text, so any library's message may be shown.
            raise PrivRayError(f"a {name.lower()} stopped: {root_cause(error)}\n{traceback.format_exc()}") from None

    return shards.Stage(lambda: partial(explained, step, explained(start)), pool, name)
