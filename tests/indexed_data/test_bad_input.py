"""Bad input gets one message with the place and the cause, and costs no earlier work."""

import bz2
import gzip
import io
import json
import lzma
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from backports import zstd

from indexed_data import DataError, IndexedDataset
from indexed_data.indexing.staging import staged
from tests.indexed_data.support import texts_of, write_jsonl

GOOD = b'{"text": "fine"}\n'
MANY = b"".join(b'{"text": "%d"}\n' % (number * 7919) for number in range(500))


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :]


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


REFUSALS = [
    ("a.jsonl", GOOD + b'\n{"text": "cut', r"a.jsonl, line 3: not valid JSON.*--skip-bad"),
    (
        "a.jsonl",
        b'{"body": "x", "meta": {"url": "y"}}',
        r"line 1: there is no field 'text'.*'body', 'meta', 'meta.url'",
    ),
    ("a.jsonl", b'{"Text": "x", "TEXT": "y"}', r"line 1: there is no field 'text'.*'Text', 'TEXT'"),
    ("a.jsonl", GOOD + b'{"text": 7}', r"line 2: the field 'text' holds 7, not a string"),
    ("a.jsonl", b'{"text": {"en": "x"}}', r"such as 'text.en'"),
    ("a.jsonl", GOOD + b"[1]", r"line 2: the row is an array"),
    ("a.jsonl", GOOD + b'{"text": "caf\xe9"}', r"line 2: the byte 0xe9 \(after 'caf'\) is not UTF-8.*--encoding"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', r"line 2: \\ud83d .* half of a surrogate pair"),
    ("a.jsonl", GOOD + b'{"text": "x", "y":' + b"[" * 200 + b"]" * 200 + b"}", r"line 2: .* more than 200 levels"),
    ("a.jsonl", GOOD + b"[" * 100_000, r"line 2: .* more than 200 levels"),
    ("a.jsonl", GOOD + b'{"text": ' + b"9" * 5000 + b"}", r"line 2: .* thousands of digits"),
    ("a.jsonl", GOOD.decode().encode("utf-16-le"), r"UTF-16 without a byte-order mark.*--encoding"),
    ("a.jsonl", GOOD.decode().encode("utf-16")[:-1], r"a.jsonl is cut short or in another encoding"),
    ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", r"Git LFS pointer"),
    ("a.jsonl", b'{"text": " "}\n', r"There is no text in .*a.jsonl"),
    ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', r"line 3: the file ends inside its array"),
    ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', r"line 3: not valid JSON \(a comma"),
    ("a.json", b'[\n{"text": "a"},\n{\n\'text\': 1}]', r"line 4: not valid JSON"),
    ("a.json", b'{"data": [{"text": "a"}]}', r"no field 'text'.*'data.0.text'"),
    ("a.txt", b"one\ntwo\ncaf\xe9", r"a.txt, line 1: the byte 0xe9 .* in line 3 of the text"),
    ("a.csv", b"id;body\n1;x\n", r"line 2: there is no field 'text'.*'id', 'body'"),
    ("a.csv", b"id,kind,body\n1,text,x\n2,text,y\n", r"line 1: .*'id', 'kind', 'body', but only line 2.*--header-line"),
    ("a.csv", b'id,text\n1,"two\nlines"\n2,not, quoted\n', r"line 4: the row has 3 cells, but the header has 2"),
    ("a.csv", b"text\nends in a comma,\n", r"line 2: the row has 2 cells"),
    ("a.csv", b"id,text\n1,broken\nline\n", r"line 3: the row has 1 cell,"),
    ("a.csv", b"text,text\na,b\n", r"line 1: the header has two columns called 'text'"),
    ("a.csv", b'id,text\n1,fine\n2,"never closed\n3,x\n', r"line 3: the quotes of this row do not match"),
    ("a.tsv", b'id\ttext\n1\t"Go," he said\n', r"line 2: the quotes .*--no-quotes"),
    ("a.parquet", parquet(body=["x"], id=[1]), r"a.parquet: there is no field 'text'.*'body', 'id'"),
    ("a.parquet", parquet(text=[1]), r"a.parquet, row 1: the field 'text' holds 1"),
    ("a.parquet", parquet(text=["x"])[:-9], r"a.parquet cannot be read as Parquet"),
    ("a.arrow", GOOD, r"a.arrow cannot be read as Arrow"),
    ("a.jsonl.gz", b"", r"a.jsonl.gz has no bytes"),
    ("a.jsonl.gz", gzip.compress(MANY)[:-20], r"a.jsonl.gz is cut short or damaged"),
    ("a.jsonl.zst", zstd.compress(MANY)[:-20], r"a.jsonl.zst is cut short or damaged"),
    ("a.jsonl.xz", lzma.compress(MANY)[:-20], r"a.jsonl.xz is cut short or damaged"),
    ("a.jsonl.bz2", bz2.compress(MANY)[:-20], r"a.jsonl.bz2 is cut short or damaged"),
    ("a.jsonl.xz", lzma.compress(MANY) + b"x" + lzma.compress(GOOD), r"a.jsonl.xz is cut short or damaged"),
    ("a.jsonl.bz2", bz2.compress(MANY) + b"x" + bz2.compress(GOOD), r"a.jsonl.bz2 is cut short or damaged"),
    ("a.jsonl.gz", flipped(gzip.compress(MANY), 12), r"a.jsonl.gz is cut short or damaged"),
    ("a.jsonl.gz", gzip.compress(MANY) + b"x" + gzip.compress(GOOD), r"a.jsonl.gz is cut short or damaged"),
    ("a.jsonl.zst", zstd.compress(MANY) + b"x" + zstd.compress(GOOD), r"a.jsonl.zst is cut short or damaged"),
    ("a.png", random.Random(0).randbytes(5000), r"a.png is a binary file"),
    ("a.tar.gz", gzip.compress(GOOD), r"a.tar.gz is an archive"),
]


def contents_of(folder: Path):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_refusal_names_the_cause_and_leaves_the_earlier_dataset_as_it_was(index, tmp_path, name, content, message):
    index(write_jsonl(tmp_path / "earlier.jsonl", ["earlier"]))
    (tmp_path / name).write_bytes(content)
    before = contents_of(tmp_path)
    with pytest.raises(DataError, match=message):
        index(tmp_path / name)
    assert contents_of(tmp_path) == before


def test_skipped_rows_are_listed_and_empty_documents_counted(index, tmp_path, capsys):
    source = tmp_path / "a.jsonl"
    source.write_bytes(GOOD + b'oops\n{"text": ""}\n{"text": null}\n{"other": 1}\n' + GOOD)
    prefix = index(source, "--skip-bad")
    assert texts_of(prefix) == ["fine", "fine"]
    description = IndexedDataset(prefix).description
    assert (description.bad_rows, description.empty_documents) == (2, 2)
    listing = tmp_path / "out.bad-rows.jsonl"
    listed = [json.loads(line) for line in listing.read_text().splitlines()]
    assert [(row["file"], row["line"]) for row in listed] == [(str(source), 2), (str(source), 5)]
    assert "no field 'text'" in listed[1]["cause"]
    assert f"2 bad rows, listed in {listing}" in capsys.readouterr().out

    index(write_jsonl(source, ["mended"]), "--skip-bad")
    assert not listing.exists()


def test_skipping_does_not_hide_a_mistyped_field(index, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(GOOD * 20_000)
    with pytest.raises(DataError, match=r"first 10,000 rows are all bad.*no field 'txet'"):
        index(tmp_path / "a.jsonl", "--skip-bad", "--field", "txet")


class Endless(io.RawIOBase):
    def __init__(self, start, filler):
        self.rest, self.filler, self.served = start, filler, 0

    def readinto(self, buffer):
        data = (self.rest + self.filler * len(buffer))[: len(buffer)]
        self.rest, self.served = b"", self.served + len(data)
        assert self.served < 1_000_000, "it read on, far past the limit"
        buffer[:] = data
        return len(data)


@pytest.mark.parametrize(
    ("start", "filler", "flags"),
    [
        (b'{"text": "', b"x", ()),
        (b'[{"text": "', b"x", ()),
        (b'[{"text": [', b" \n", ()),
        (b'id,text\n1,"', b"x\n", ()),
        (b"id,text\n1,", b"x", ()),
        (b"x", b"x\n", ()),
        (b"x", b"x\n", ("--text-unit", "paragraph")),
        (b"x", b"x", ("--text-unit", "line")),
    ],
)
def test_an_endless_row_is_refused_at_the_limit(index, monkeypatch, start, filler, flags):
    monkeypatch.setattr("indexed_data.readers.records.MAX_ROW_CHARACTERS", 10_000)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=Endless(start, filler)))
    with pytest.raises(DataError, match=r"standard input, line \d+: one row has over 10,000 characters"):
        index("-", *flags)


def test_rows_after_one_that_is_too_long_keep_their_lines(index, tmp_path, monkeypatch):
    monkeypatch.setattr("indexed_data.readers.records.MAX_ROW_CHARACTERS", 100)
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "' + b"x" * 200_000 + b'"}\n' + GOOD + b"oops\n")
    assert texts_of(index(tmp_path / "a.jsonl", "--skip-bad")) == ["fine"]
    assert [json.loads(line)["line"] for line in (tmp_path / "out.bad-rows.jsonl").read_text().splitlines()] == [1, 3]


def test_two_jobs_cannot_write_one_prefix(index, tmp_path):
    with staged(tmp_path / "out"), pytest.raises(DataError, match="Another job is writing"):
        index(write_jsonl(tmp_path / "a.jsonl", ["x"]))
