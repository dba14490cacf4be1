"""CPU seconds and peak memory of `privray inspect` on oversized and damaged files, under a 4 GiB cap."""

import io
import json
import os
import random
import resource
import subprocess
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import openpyxl
import pyarrow as pa

from benchmarks import common

ROW = {"prompt": "Is the kiln on?", "chosen": "It is on.", "rejected": "Who knows."}


def noise(characters: int) -> str:
    return random.Random(0).randbytes(characters // 2).hex()


def workbook(rows: str, shared: str = "") -> bytes:
    """Put raw `rows` under a header. A cell of type `s` and value 3 has the `shared` string."""
    (book := openpyxl.Workbook()).active.append(list(ROW))
    book.save(plain := io.BytesIO())
    strings = "".join(f"<si><t>{text}</t></si>" for text in (*ROW, shared))
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(made := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target:
        parts = {name: source.read(name).decode() for name in source.namelist()}
        parts["xl/worksheets/sheet1.xml"] = parts["xl/worksheets/sheet1.xml"].replace(
            "</sheetData>", rows + "</sheetData>"
        )
        parts["xl/sharedStrings.xml"] = f'<sst xmlns="{openpyxl.xml.constants.SHEET_MAIN_NS}">{strings}</sst>'
        if kind not in (types := parts["[Content_Types].xml"]):
            listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
            parts["[Content_Types].xml"] = types.replace("</Types>", listed)
        for name, text in parts.items():
            target.writestr(name, text)
    return made.getvalue()


def sheet_row(number: int, first: str = "", last: str = "") -> str:
    cells = [f'<c t="inlineStr"><is><t>{text} {number}</t></is></c>' for text in ROW.values()]
    return f'<row r="{number}">{first or cells[0]}{cells[1]}{cells[2]}{last}</row>'


def arrow(count: int, **columns: pa.Array) -> bytes:
    table = pa.table({name: pa.repeat(text, count) for name, text in ROW.items()} | columns)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    return file.getvalue()


def with_a_wrong_offset() -> bytes:
    sound, size = arrow(2), len(ROW["prompt"])
    offsets = [b"".join(n.to_bytes(4, "little") for n in (0, middle, 2 * size)) for middle in (size, 2**30)]
    return sound.replace(*offsets, 1)


def _ranking() -> bytes:
    return json.dumps({"instruction": noise(2 << 20), "output": [f"a{n}" for n in range(150_000)]}).encode()


def _transcript() -> bytes:
    turns = "\n\nHuman: a\n\nAssistant: b" * 50_000
    return json.dumps({"chosen": turns + " yes", "rejected": turns + " no"}).encode()


def _tree() -> bytes:
    answers = [{"role": "assistant", "text": text, "rank": rank} for rank, text in enumerate("ab")]
    asked = [{"role": "prompter", "text": f"q{n}", "replies": answers} for n in range(10_000)]
    root = {"role": "prompter", "text": noise(2 << 20), "replies": [answers[0] | {"replies": asked}]}
    return json.dumps({"message_tree_id": "t", "prompt": root}).encode()


def _printed_list() -> bytes:
    return json.dumps([ROW | {"prompt": repr([{"role": "user", "content": "a"}] * 400_000)}]).encode()


def _nulls() -> bytes:
    nulls = pa.Array.from_buffers(pa.null(), 10**9, [None])
    return arrow(1, unused=pa.LargeListArray.from_arrays([0, 10**9], nulls))


def _one_long_value() -> bytes:
    return arrow(5000, prompt=pa.DictionaryArray.from_arrays(pa.repeat(0, 5000), [noise(3_500_000)]))


def _styled() -> bytes:
    return workbook("".join(sheet_row(n, last=f'<c r="XFD{n}" s="0"/>') for n in range(2, 10_002)))


def _shared_string() -> bytes:
    return workbook("".join(sheet_row(n, '<c t="s"><v>3</v></c>') for n in range(2, 10_002)), "word " * 700_000)


# By the file's name: what makes it, and how many pairs it gives or why it is refused.
FILES: dict[str, tuple[Callable[[], bytes], int | str]] = {
    "styled-rows.xlsx": (_styled, 10_000),
    "far-row.xlsx": (lambda: workbook(sheet_row(2_000_000_000)), 1),
    "shared-string.xlsx": (_shared_string, "unpacks to more"),
    "ranking.jsonl": (_ranking, 1),
    "transcript.jsonl": (_transcript, 1),
    "tree.jsonl": (_tree, "repeat more text"),
    "dictionary.arrow": (_one_long_value, "unpacks to more"),
    "nulls.arrow": (_nulls, "unpacks to more"),
    "offset.arrow": (with_a_wrong_offset, "damaged"),
    "printed-list.json": (_printed_list, "too many"),
    "row.json": (lambda: json.dumps([ROW | {"unused": "a" * (17 << 20)}]).encode(), "limit of 16 MiB"),
    "cell.csv": (lambda: f"{','.join(ROW)},unused\n{','.join(ROW.values())},{'a' * (5 << 20)}\n".encode(), 1),
}


def main() -> None:
    options, rows = common.parser(__doc__).parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, (make, _) in FILES.items():
            size = (file := Path(folder, name)).write_bytes(make())
            process = subprocess.Popen(
                common.command("inspect", file, "--samples", 0),
                env=common.environment(Path(folder, "home")),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)),
            )
            _, status, used = os.wait4(process.pid, 0)
            outcome = {0: "read", 2: "refused"}.get(os.waitstatus_to_exitcode(status), "CRASHED")
            seconds, peak = f"{used.ru_utime + used.ru_stime:.1f}", f"{used.ru_maxrss / 2**20:.2f}"
            rows.append({"File": name, "KB": f"{size / 1000:,.0f}", "Is": outcome, "CPU s": seconds, "Peak GiB": peak})
    common.report(rows, rows, options.json)


if __name__ == "__main__":
    main()
