"""`privray scrub`: private data, less its duplicates and the personal details that a detector finds."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from privray.artifacts.releases import find_release
from privray.data.cells import written_id
from privray.data.pair_files import RICH_MESSAGES, Form
from privray.data.pii import require_detector
from privray.data.reader import ORIGIN, TIES_DROPPED
from privray.data.scrubbing import Scrubbed
from privray.data.selection import PrivatePairs
from privray.data.snapshot import MESSAGES
from privray.data.turns import TOOLS, as_chat, response_chat, split_tools
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.storage import output_path, private_file
from privray.workflows.command_options import ScrubOptions
from privray.workflows.inputs import PrivateData, report_selection

_COLUMNS = ("prompt", "response_a", "response_b", "winner")
_THUMB_COLUMNS = ("prompt", "completion", "label")


def run(options: ScrubOptions) -> dict[str, Any]:
    out = output_path(options.out)
    if (ending := out.suffix.lower()) not in (".jsonl", ".parquet") or out.exists():
        raise InputError(f"--out {out} should be a new .jsonl or .parquet file")
    if release := find_release(options.data):
        raise InputError(f"{release.folder} is released already; scrub the private data, before its release")
    private = PrivateData.open(options.data, options)
    names = {"row_id": private.reader.id_column, "annotator": private.reader.annotator_column}
    if set(names.values()) & {*_COLUMNS, *_THUMB_COLUMNS, TOOLS, ORIGIN, TIES_DROPPED}:
        raise InputError(
            "--id-column and --annotator-column are copied unscrubbed, so neither can be the text or the vote"
        )
    require_detector(options.spacy_model)
    with scratch() as temporary, private_file(out) as file:
        report_selection(pairs := private.read(temporary))
        scrubbed = Scrubbed(pairs, options.spacy_model, options.similarity, temporary)
        notes = {ORIGIN: pairs.snapshot.text_digest.hex()}
        notes |= {TIES_DROPPED: "yes"} if options.ties == "drop" or pairs.snapshot.lacks_ties else {}
        rows = (row | notes for row in _rows(pairs, scrubbed, names))
        if ending == ".parquet":
            _write_parquet(rows, file, [*notes, *filter(None, names.values())], pairs)
        else:
            for row in rows:
                file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
        if not (kept := len(pairs) - sum(scrubbed.removed.values())):
            raise InputError("no comparison is left: every pair's responses differed only in personal details")
    counts = {"removed": scrubbed.removed, "replaced": dict(scrubbed.replaced.most_common()), "skipped": pairs.left_out}
    return {"out": str(out), "pairs": kept, **counts}


def _rows(pairs: PrivatePairs, scrubbed: Scrubbed, names: dict[str, str | None]) -> Iterator[dict[str, Any]]:
    votes, form = pairs.snapshot.index["vote"], Form.of(pairs)
    columns, words = (_THUMB_COLUMNS, ("up", "down", "tie")) if form.is_thumbs else (_COLUMNS, ("a", "b", "tie"))
    for position, text, given in scrubbed:
        tools, turns = split_tools(text.prompt)
        prompt = turns[0][1] if form.is_plain else as_chat(turns)
        responses = map(response_chat, text.responses) if form.is_rich else text.responses
        row = dict(zip(columns, (prompt, *responses, words[votes[position]]), strict=True))
        if not pairs.snapshot.has_votes:
            del row["label"]
        row |= {TOOLS: tools} if form.is_rich else {}
        given["annotator"] = written_id(given["annotator"] or "")
        yield row | {name: given[key] for key, name in names.items() if name}


def _write_parquet(rows: Iterator[dict[str, Any]], file: IO[bytes], names: list[str], pairs: PrivatePairs) -> None:
    form = Form.of(pairs)
    columns = _THUMB_COLUMNS if form.is_thumbs else _COLUMNS
    types = dict.fromkeys([*columns, *([TOOLS] if form.is_rich else []), *names], pa.string())
    types |= (
        dict.fromkeys(columns[:-1], RICH_MESSAGES) if form.is_rich else {} if form.is_plain else {"prompt": MESSAGES}
    )
    schema = pa.schema({name: kind for name, kind in types.items() if name != "label" or pairs.snapshot.has_votes})
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while batch := list(islice(rows, 4096)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
