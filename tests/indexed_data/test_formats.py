"""Every format, however it was saved, gives the same documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from backports import zstd

from indexed_data.readers import ReadOptions, read_rows
from indexed_data.readers.fields import pick
from tests.indexed_data.support import pair_bytes, random_texts, texts_of, write_jsonl

TEXTS = [*random_texts(0, 20), " padded ", "text", "line\u2028and\x85form\x0cfeed", "ends in a break\n"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def jsonl(rows=ROWS, end="\n", ensure_ascii=False):
    return "".join(json.dumps(row, ensure_ascii=ensure_ascii) + end for row in rows)


def table(header=("id", "text"), rows=ROWS, end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue().replace("\r\n", end)


def columnar(write, rows=ROWS):
    file = io.BytesIO()
    write(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def arrow_stream(data, file):
    with pyarrow.ipc.new_stream(file, data.schema) as writer:
        writer.write_table(data, max_chunksize=7)


TEXTUAL = {
    "a.jsonl": jsonl(),
    "escaped.ndjson": jsonl(ensure_ascii=True),
    "crlf.jsonl": jsonl(end="\r\n"),
    "cr.jsonl": jsonl(end="\r"),
    "blank-rows.jsonl": "\n" + jsonl(end="\n \n\n"),
    "no-last-break.jsonl": jsonl().rstrip("\n"),
    "joined.jsonl": jsonl(ROWS[:5]) + "\ufeff" + jsonl(ROWS[5:]),
    "UPPER.JSONL": jsonl([{"TEXT": text} for text in TEXTS]),
    "lines.json": jsonl(),
    "lines.txt": jsonl(),
    "split.jsonl.01": jsonl(),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "from-jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(),
    "CRLF.CSV": table(("ID", "Text"), end="\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "bars.csv": table(delimiter="|"),
    "hinted.csv": "sep=:\n" + table(delimiter=":"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "blank-rows.csv": "\n" + table(end="\n,\n\n"),
    "titled.csv": "Corpus export,\n\n" + table(),
    "titled-semicolons.csv": "Corpus, second draft\n" + table(delimiter=";"),
    "from-pandas.csv": table(("", "text")),
    "empty-last-column.csv": table(end=",\n"),
    "one-column.csv": table(["text"], [{"text": text} for text in TEXTS]),
    "joined.csv": table(rows=ROWS[:5]) + "\ufeff" + table(rows=ROWS[5:]),
    "a.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "from-excel.txt": table(delimiter="\t", end="\r\n"),
}
BINARY = {
    "a.parquet": columnar(lambda data, file: pyarrow.parquet.write_table(data, file, row_group_size=7)),
    "bytes.parquet": columnar(pyarrow.parquet.write_table, [{"text": text.encode()} for text in TEXTS]),
    "a.feather": columnar(pyarrow.feather.write_feather),
    "stream.arrow": columnar(arrow_stream),
}
CLEAN = {name: TEXTUAL[name].encode() for name in ("a.jsonl", "array.json", "a.csv", "a.tsv")} | BINARY
PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "BZ2": bz2.compress}


@pytest.fixture
def check(index, tmp_path):
    clean = index(write_jsonl(tmp_path / "clean.jsonl", TEXTS), output="clean")
    assert texts_of(clean) == TEXTS

    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content)
        assert pair_bytes(index(tmp_path / name, *flags)) == pair_bytes(clean), name

    return run


@pytest.mark.parametrize("name", TEXTUAL)
def test_each_layout_in_each_encoding_gives_the_clean_bytes(check, name):
    check(name, TEXTUAL[name].encode())
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
        check(name, ("\ufeff" + TEXTUAL[name]).encode(encoding))


@pytest.mark.parametrize("name", CLEAN)
def test_each_format_packed_in_each_way_gives_the_clean_bytes(check, name):
    content = CLEAN[name]
    check(name, content)
    check("nameless", content)
    check(f"{name}.gz", content)  # unpacked by a browser, which kept the name
    for ending, pack in PACKERS.items():
        check(f"{name}.{ending}", pack(content))
        check(name, pack(content[:100]) + pack(content[100:]))


def test_the_files_of_parallel_and_long_range_compressors_are_read(check):
    content = CLEAN["a.jsonl"]
    frame = zstd.compress(content)
    check("pzstd.jsonl.zst", struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame)
    # Without the size in advance, the frame asks for the whole window, as after `zstd --long=31` in a pipe.
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    check("long.jsonl.zst", packer.compress(content) + packer.flush())
    for ending in ("gz", "xz", "BZ2"):
        check(
            f"padded.jsonl.{ending}", b"".join(PACKERS[ending](part) + bytes(4) for part in (content[:9], content[9:]))
        )


def test_a_text_that_starts_like_a_compressed_file_is_text(index, tmp_path):
    lines = [f"BZh{number}" for number in range(10)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    flags = ("--text-unit", "line", "--shard")
    shards = [index(tmp_path / "a.txt", *flags, f"{number}/2", output=f"shard{number}") for number in range(2)]
    assert [text for shard in shards for text in texts_of(shard)] == lines


def test_an_array_may_hold_whatever_a_line_of_jsonl_may(tmp_path):
    rows = [b'{"a": NaN, "b": %d}' % 10**30, b'{"a": "\\ud83d"}', b'{"a": "\xe9"}', b'{"a": 1e400}']
    (tmp_path / "a.json").write_bytes(b"[\n" + b",\n".join(rows) + b",\n]")
    errors = []
    read = [row.fields for row in read_rows(tmp_path / "a.json", on_bad=errors.append)]
    assert repr(read) == repr([json.loads(rows[0]), json.loads(rows[3])])
    assert len(errors) == 2 and "line 3" in str(errors[0]) and "line 4" in str(errors[1])


@pytest.mark.parametrize("name", CLEAN)
def test_standard_input_is_read_in_each_format(index, monkeypatch, name):
    for content in (CLEAN[name], gzip.compress(CLEAN[name])):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(content)))
        assert texts_of(index("-")) == TEXTS


def test_an_array_is_read_wherever_its_buffer_ends(tmp_path, monkeypatch):
    rows = [{"a": [True, None, -1.5e10, "🙂\\"], "b": {"c": float("-inf")}}, {"d": ""}] * 2
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    for size in range(1, 60):
        monkeypatch.setattr("indexed_data.readers.json_rows._READ_CHARACTERS", size)
        read = [(row.fields, row.place.number) for row in read_rows(tmp_path / "a.json")]
        assert read == list(zip(rows, [2, 13, 16, 27], strict=True))


def test_nested_fields(check):
    nested = [{"doc": {"turns": [{"body": "no"}, {"body": text}]}} for text in TEXTS]
    check("a.jsonl", jsonl(nested).encode(), "--field", "doc.turns.1.body")
    check("a.parquet", columnar(pyarrow.parquet.write_table, nested), "--field", "doc.turns.1.body")
    check("a.csv", table(("id", "doc.body")).encode(), "--field", "doc.body")


def test_options_settle_what_the_file_does_not_tell(check, index, tmp_path):
    check("a.jsonl", jsonl().encode("utf-16-le"), "--encoding", "utf-16-le")
    check("a.jsonl", jsonl().encode("gb18030"), "--encoding", "gb18030")
    check("a.csv", table(delimiter="^").encode(), "--separator", "^")
    check("a.csv", b"made,today\nby,me\n" + table().encode(), "--header-line", "3")
    (tmp_path / "raw.tsv").write_text('id\ttext\n1\t"Go," he said\n')
    assert texts_of(index(tmp_path / "raw.tsv", "--no-quotes")) == ['"Go," he said']
    assert texts_of(index(tmp_path / "clean.jsonl", "--format", "text")) == [(tmp_path / "clean.jsonl").read_text()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_plain_text_by_each_unit(index, tmp_path, end, encoding):
    text = "Title, with text\n  indented é\n\n \n\nlast\n"
    (tmp_path / "a.txt").write_bytes(text.replace("\n", end).encode(encoding))
    expected = {
        "file": [text],
        "paragraph": ["Title, with text\n  indented é", "last"],
        "line": ["Title, with text", "  indented é", "last"],
    }
    for unit, documents in expected.items():
        assert texts_of(index(tmp_path / "a.txt", "--text-unit", unit)) == documents


def test_folders_and_globs_are_read_in_order_without_what_is_not_data(index, tmp_path):
    folder = tmp_path / "corpus"
    (folder / "b").mkdir(parents=True)
    for name in ("c", "b/2", "a", "b/1", ".hidden"):
        write_jsonl(folder / f"{name}.jsonl", [name])
    for name in ("README.md", "_SUCCESS", "dataset_info.json"):
        (folder / name).write_text("not data")
    assert texts_of(index(folder, output="corpus/first")) == ["a", "b/1", "b/2", "c"]
    assert texts_of(index(folder, output="corpus/second")) == ["a", "b/1", "b/2", "c"]
    assert texts_of(index(folder / "c.jsonl", folder / "**/*.jsonl")) == ["c", "a", "b/1", "b/2"]


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("blank-rows.jsonl", ["line 2", "line 5"]),
        ("indented.json", ["line 2", "line 6"]),
        ("titled.csv", ["line 4", f"line {5 + TEXTS[0].count(chr(10))}"]),
        ("semicolons.csv", ["line 2"]),
        ("a.parquet", ["row 1", "row 2"]),
    ],
)
def test_whole_rows_come_with_their_places(tmp_path, name, places):
    path = tmp_path / name
    path.write_bytes(BINARY.get(name) or TEXTUAL[name].encode())
    rows = list(read_rows(path))
    assert [row.fields for row in rows] == ROWS
    assert [str(row.place) for row in rows[: len(places)]] == [f"{path}, {place}" for place in places]
    assert pick(rows[1].fields, "TEXT") == TEXTS[1]


def test_a_caller_may_take_bad_rows_and_go_on(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"a": 1}\n{"a": [{"b": "\xe9"}]}\n{\n{"a": 4}\n')
    errors = []
    rows = read_rows(tmp_path / "a.jsonl", ReadOptions(), on_bad=errors.append)
    assert [row.fields for row in rows] == [{"a": 1}, {"a": 4}]
    assert [str(error).split(": ")[0][-6:] for error in errors] == ["line 2", "line 3"]


def test_a_stray_nul_does_not_make_a_file_binary(index, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\0b\n")
    assert texts_of(index(tmp_path / "a.csv")) == ["a\0b"]


def test_line_ends_inside_a_cell_are_part_of_its_text(index, tmp_path):
    (tmp_path / "a.csv").write_bytes(b'id,text\r\n1,"a\r\nb\rc\nd"\r\n')
    assert texts_of(index(tmp_path / "a.csv")) == ["a\r\nb\rc\nd"]
