"""A file that unpacks to far more than it holds is read or refused, and a damaged one never crashes the reader."""

import gzip
import io
import json
import random
from unittest.mock import patch

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import privray
from benchmarks.oversized import FILES, ROW
from tests.helpers import chat, outcomes

ROWS = [{"prompt": chat(f"SECRET {n}"), "chosen": f"SECRET a{n}", "rejected": f"b{n}", "n": n} for n in range(20)]


@pytest.mark.long
@pytest.mark.parametrize("name", FILES)
def test_an_oversized_file_is_read_or_refused_with_its_cause(name, tmp_path):
    make, expected = FILES[name]
    (file := tmp_path / name).write_bytes(make())
    if isinstance(expected, int):
        assert len(outcomes(file)) == expected
    else:
        with pytest.raises(privray.InputError, match=expected):
            outcomes(file)


def parquet(file):
    pq.write_table(pa.Table.from_pylist(ROWS), file)


def arrow(file):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(1, "chosen", table["chosen"].dictionary_encode())
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


def workbook(file):
    (book := openpyxl.Workbook()).active.append(list(ROWS[0]))
    for row in ROWS:
        book.active.append([json.dumps(row["prompt"]), *list(row.values())[1:]])
    book.save(file)


def gzipped(file):
    file.write(gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0))


@pytest.mark.parametrize(
    ("name", "write"), [("a.parquet", parquet), ("a.arrow", arrow), ("a.xlsx", workbook), ("a.jsonl.gz", gzipped)]
)
def test_a_damaged_file_is_read_or_gives_a_cause(name, write, tmp_path):
    write(sound := io.BytesIO())
    (file := tmp_path / name).write_bytes(sound.getvalue())
    assert len(outcomes(file)) == len(ROWS)
    rng, refusals = random.Random(0), []
    for _ in range(150):
        content = bytearray(sound.getvalue())
        at, size = rng.randrange(len(content)), rng.choice([1, 4, 32])
        content[at : at + size] = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b""])
        file.write_bytes(content[: at if rng.random() < 0.1 else None])
        try:
            outcomes(file)
        except privray.InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 30
    assert not [said for said in refusals if "Error" in said or "SECRET" in said or name not in said]


@pytest.mark.parametrize("kind", [pa.string_view(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_arrow_text_reads_the_same_in_each_of_its_layouts(kind, tmp_path):
    table = pa.table({name: pa.array([f"{name} of some length"], kind) for name in ("prompt", "chosen", "rejected")})
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert outcomes(tmp_path / "a.arrow")[0][1:] == ("chosen of some length", "rejected of some length")


def test_a_packed_arrow_stream_is_measured_before_it_is_unpacked(tmp_path):
    def inspected(row):
        table, packed = pa.Table.from_pylist([row]), pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(file := tmp_path / "rows.arrow", table.schema, options=packed) as stream:
            stream.write(table)
        with patch("privray.data.files.columnar._batch_bytes", return_value=0):
            return privray.inspect(file)

    assert inspected(ROW)["pairs"] == 1
    with pytest.raises(privray.InputError, match="unpacks to more"):
        inspected(ROW | {"unused": "a" * (64 << 20)})
