"""Read public prompts: from the file types that pairs come in, or from text with a prompt a line."""

import dataclasses
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.cells import Row, field, is_blank, items, structured
from privray.data.conversations import prompt_turns, with_system
from privray.data.files.places import NOT_UTF8, bad_row, guarded_listing, listing
from privray.data.files.rows import read_rows
from privray.data.files.sources import Shard, absolute, find_files, split, text_file
from privray.data.identity import QUESTION, question_keys
from privray.data.pairs import BROKEN_UNICODE, EMPTY_PROMPT, Conversation, RowError, Skip, SkipRow
from privray.data.shapes import alpaca_prompt
from privray.data.turns import CALLS, as_chat
from privray.runtime.errors import InputError
from privray.runtime.locations import open_in_parts
from privray.runtime.shards import map_shards

_COLUMNS = ("prompt", "messages", "instruction")
_REPEAT = Skip("the prompt is a repeat")
_USES_TOOLS = Skip("a turn is a tool call or its result")


# Below this, starting Ray Data costs more time than it saves.
DIRECT_BYTES = 16 << 20
_FILE_PROMPTS = 50_000
# Each prompt's hash, and where its line of JSON lies.
_PLACE = np.dtype([("key", "V32"), ("file", "<i4"), ("start", "<i8"), ("stop", "<i8")])


@dataclass(frozen=True)
class Stretch:
    """Some prompts that wait in files. Whoever iterates over them reads them."""

    files: dict[int, Path]
    places: NDArray[Any]

    def __iter__(self) -> Iterator[Conversation]:
        texts = {}
        for number, path in self.files.items():
            # A file is sorted as the prompts are, so one read fetches all that it has of them.
            own = self.places[self.places["file"] == number]
            with open_in_parts(path) as file:
                texts[number] = (file.seek(int(own["start"][0])), file.read(int(own["stop"][-1] - own["start"][0])))
        for _, number, start, stop in self.places.tolist():
            offset, text = texts[number]
            yield tuple((role, said) for role, said in json.loads(text[start - offset : stop - offset]))


@dataclass
class Prompts:
    """Each prompt once, in the order of its hash, so that any run of them is a fair sample. Their text stays on disk.

    `questions` has the `question_keys` of what their users say. `shortest` has one prompt for each order of roles.
    """

    files: list[Path] = dataclasses.field(default_factory=list)
    places: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, _PLACE))
    questions: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, QUESTION))
    shortest: list[Conversation] = dataclasses.field(default_factory=list)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    is_large: bool = False

    def __len__(self) -> int:
        return len(self.places)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.places["key"].tobytes()).hexdigest()

    def stretch(self, start: int = 0, stop: int | None = None) -> Iterable[Conversation]:
        """A small set's prompts are read at once, so that workers need not see the files."""
        places = self.places[start:stop]
        stored = Stretch({number: self.files[number] for number in np.unique(places["file"]).tolist()}, places)
        return stored if self.is_large else list(stored)


def prompt_files(location: str) -> list[Shard]:
    suffix = PurePosixPath(location.lower().removesuffix(".gz")).suffix
    is_text = suffix == ".txt" or (not suffix and Path(absolute(location)).is_file())
    return [text_file(location)] if is_text else find_files([location])


def store_prompts(location: str, limit: int | None, folder: Path) -> Prompts:
    """Keep the prompts in `folder`. With `limit`, reading stops once the file has given that many."""
    files = prompt_files(location)
    size = sum(file.size for file in files)
    jobs = [files] if limit else [[shard] for file in files for shard in (split(file) if file.format else [file])]
    on_ray = size > DIRECT_BYTES and (limit or size) > _FILE_PROMPTS
    found = map_shards(partial(_store, folder, limit), list(enumerate(jobs)), on_ray=on_ray)
    prompts = _joined([part for parts in found for part in parts])
    if not prompts:
        reasons = "; ".join(f"{count} because {reason}" for reason, count in prompts.skipped.items())
        raise InputError(f"{location} has no usable prompt" + (f": skipped {reasons}" if reasons else ""))
    prompts.is_large = on_ray
    return prompts


def _store(folder: Path, limit: int | None, job: tuple[int, list[Shard]]) -> list[Prompts]:
    parts, seen = [Prompts()], set()

    def new_prompts() -> Iterator[tuple[bytes, bytes, Conversation]]:
        for prompt in (prompt for shard in job[1] for prompt in _read(shard)):
            try:
                line = b"" if isinstance(prompt, Skip) else json.dumps(prompt, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                prompt, line = BROKEN_UNICODE, b""
            if isinstance(prompt, Skip) or (key := hashlib.sha256(line).digest()) in seen:
                parts[0].skipped[(prompt if isinstance(prompt, Skip) else _REPEAT).reason] += 1
            else:
                seen.add(key)
                yield key, line, prompt

    wanted = islice(new_prompts(), limit)
    while some := sorted(islice(wanted, _FILE_PROMPTS)):
        keys, lines, prompts = zip(*some, strict=True)
        (path := folder / f"prompts-{job[0]}-{len(parts)}").write_bytes(b"".join(lines))
        places, edges = np.zeros(len(keys), _PLACE), np.cumsum([0, *map(len, lines)])
        places["key"], places["start"], places["stop"] = np.frombuffer(b"".join(keys), "V32"), edges[:-1], edges[1:]
        asked = (said for prompt in prompts for role, said in prompt if role == "user")
        parts.append(Prompts([path], places, question_keys(asked), _shortest(prompts)))
    return parts


def _shortest(prompts: Iterable[Conversation]) -> list[Conversation]:
    longest_first = sorted(prompts, key=lambda prompt: -sum(len(said) for _, said in prompt))
    return list({tuple(role for role, _ in prompt): prompt for prompt in longest_first}.values())


def _joined(parts: list[Prompts]) -> Prompts:
    whole = Prompts(shortest=_shortest(prompt for part in parts for prompt in part.shortest))
    for part in parts:
        part.places["file"] = len(whole.files)
        whole.files += part.files
        whole.skipped += part.skipped
    places = np.concatenate([part.places for part in parts])
    whole.places = places[np.unique(places["key"].copy().view("S32"), return_index=True)[1]]
    whole.questions = np.concatenate([part.questions for part in parts])
    whole.skipped += Counter({_REPEAT.reason: len(places) - len(whole.places)})
    return whole


def _read(file: Shard) -> Iterator[Conversation | Skip]:
    if file.format is None:
        yield from _lines(file)
        return
    for place, row in read_rows(file, lambda names: any(name in names for name in _COLUMNS)):
        try:
            yield _ready_for_a_reply(_turns(row))
        except SkipRow as skipped:
            yield skipped.skip
        except RowError as error:
            raise bad_row(file, place, str(error)) from None


def _lines(file: Shard) -> Iterator[Conversation]:
    try:
        with file.open() as stream:
            for number, line in enumerate(io.TextIOWrapper(stream, encoding="utf-8-sig"), start=1):
                if number == 1 and isinstance(structured(line), dict):
                    raise bad_row(file, ("line", 1), "this is JSON, not a prompt; give the file a .jsonl name")
                if line.strip():
                    yield (("user", line.strip()),)
    except UnicodeDecodeError:
        raise InputError(f"{file.uri}: {NOT_UTF8}") from None
    except (OSError, EOFError) as error:
        raise InputError(f"{file.uri} cannot be read: {getattr(error, 'strerror', None) or 'it is damaged'}") from None


def _turns(row: Row) -> Conversation:
    if not any(name in row for name in _COLUMNS):
        raise RowError(
            f"a prompt needs a column {listing(_COLUMNS[:2])} or 'instruction'; it has {guarded_listing(row)}"
        )
    # Data sets that have both repeat only the first question under `prompt`.
    if not is_blank(row.get("messages")):
        return with_system(prompt_turns(items(row["messages"], "messages"), "messages"), row.get("system"))
    if not is_blank(row.get("prompt")):
        return with_system(prompt_turns(row["prompt"], "prompt"), row.get("system"))
    # Self-Instruct keeps the input with its example answers.
    example: Any = next(iter(items(row.get("instances"), "instances")), None)
    return alpaca_prompt({"input": field(example, "input")} | row)


def _ready_for_a_reply(turns: Conversation) -> Conversation | Skip:
    """Fine-tuning data ends with an answer, which is left off."""
    chat = as_chat(turns)
    if any(CALLS in said or said["role"] == "tool" for said in chat):
        return _USES_TOOLS
    turns = tuple((said["role"], said["content"]) for said in chat)
    asked = [number for number, (role, content) in enumerate(turns) if role == "user" and content.strip()]
    return tuple((role, content.strip()) for role, content in turns[: asked[-1] + 1]) if asked else EMPTY_PROMPT
