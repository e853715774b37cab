"""The tokens round each document, several fields in one, and Arrow's JSON columns."""

import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from indexed_data import DataError, IndexedDataset
from indexed_data.corpus import open_corpus
from indexed_data.readers import read_rows
from indexed_data.tokenizer import load_tokenizer
from tests.indexed_data.support import save_word_tokenizer, texts_of, write_jsonl

START, END, A, B = 0, 1, 3, 4


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("marks")


@pytest.fixture
def words(shared_folder, monkeypatch):
    """Makes a tokenizer. All share one cache, since loading one starts a process."""
    monkeypatch.setenv("ENVTRAINER_CACHE", str(shared_folder / "cache"))

    def make(start="<s>", adds=True):
        folder = shared_folder / f"{len(start)}-{adds}"
        return str(folder) if folder.exists() else save_word_tokenizer(folder, start, adds)

    return make


def ids_of(dataset):
    return [ids.tolist() for ids in (dataset if isinstance(dataset, IndexedDataset) else IndexedDataset(dataset))]


def test_documents_start_as_the_tokenizer_starts_them_and_get_each_token_once(index, words, tmp_path):
    from transformers import AutoTokenizer

    path = write_jsonl(tmp_path / "a.jsonl", ["a b", "a b</s>", "<s>a b", "\n<s>a b</s>\n"])
    expected = [*AutoTokenizer.from_pretrained(words())("a b").input_ids, END]
    assert expected[0] == START
    assert ids_of(index(path, tokenizer=words())) == [expected] * 4
    assert ids_of(index(path, "--no-bos", tokenizer=words()))[:3] == [expected[1:], expected[1:], expected]
    assert ids_of(index(path, "--no-eos", tokenizer=words()))[:2] == [expected[:-1], expected]


def test_a_start_token_that_the_tokenizer_never_adds_is_left_out(index, words, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "b</s>"])
    assert ids_of(index(path, tokenizer=words(adds=False))) == [[A, END], [B, END]]
    assert ids_of(index(path, "--bos", tokenizer=words(adds=False))) == [[START, A, END], [START, B, END]]


def test_a_token_that_starts_and_ends_documents_stands_once_between_two(index, words, tmp_path):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", ["a", "b</s>"]), words(start="</s>")
    assert ids_of(index(path, tokenizer=tokenizer)) == [[A, END], [B, END]]
    assert ids_of(index(path, "--no-eos", tokenizer=tokenizer))[0] == [END, A]
    assert ids_of(index(path, "--bos", tokenizer=tokenizer)) == [[END, A, END], [END, B, END]]


def test_the_cache_keeps_each_way_of_marking_apart(words, tmp_path):
    path, tokenizer = str(write_jsonl(tmp_path / "a.jsonl", ["a</s>"])), load_tokenizer(words())
    assert ids_of(open_corpus(path, lambda: tokenizer)) == [[START, A, END]]
    assert ids_of(open_corpus(path, lambda: tokenizer, bos=False)) == [[A, END]]


def test_datasets_indexed_both_ways_are_not_merged(index, merge, words, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(DataError, match="--no-bos"):
        merge(index(path, tokenizer=words()), index(path, "--no-bos", tokenizer=words(), output="other"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.arrow"])
def test_repeated_fields_make_one_document_in_their_order(name, index, tmp_path):
    rows = [{"answer": "4", "id": "x", "question": "2+2?"}, {"answer": None, "id": "y", "question": "why?"}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "a.csv").write_text("answer,id,question\n4,x,2+2?\n,y,why?\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), tmp_path / "a.arrow")
    (notes := tmp_path / "notes.txt").write_text("plain")
    written = index(tmp_path / name, notes, "--field", "question", "--field", "answer")
    assert texts_of(written) == ["2+2?\n\n4", "why?", "plain"]
    with pytest.raises(DataError, match="there is no field 'anser'"):
        index(tmp_path / name, "--field", "question", "--field", "anser")


def test_json_columns_and_maps_read_as_objects_at_any_depth(index, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [
        {"text": 'a "b"', "meta": {"body": "one", "n": 0.3}, "turns": [{"extra": {"x": None}}, {"extra": [1]}]},
        {"text": "c", "meta": {"body": "two", "other": []}, "turns": [{"extra": None}]},
    ]
    features = {"text": datasets.Json(), "meta": datasets.Json(), "turns": datasets.List({"extra": datasets.Json()})}
    saved = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    saved.save_to_disk(tmp_path / "saved")
    saved.to_parquet(tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", *(tmp_path / "saved").glob("*.arrow")):
        assert [row.fields for row in read_rows(path)] == rows
        assert texts_of(index(path, "--field", "text", "--field", "meta.body")) == ['a "b"\n\none', "c\n\ntwo"]
    maps = pyarrow.array([[("body", "three")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    pyarrow.parquet.write_table(pyarrow.table({"meta": maps}), tmp_path / "maps.parquet")
    assert texts_of(index(tmp_path / "maps.parquet", "--field", "meta.body")) == ["three"]


def test_broken_json_in_a_column_is_a_bad_row(index, tmp_path):
    column = pyarrow.array(['"good"', "{bad"], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), path := tmp_path / "a.parquet")
    with pytest.raises(DataError, match="row 2: a JSON column does not hold valid JSON"):
        index(path)
    assert texts_of(index(path, "--skip-bad")) == ["good"]
