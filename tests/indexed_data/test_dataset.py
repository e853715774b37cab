import json
import os
import pickle
import re
import struct
import tracemalloc
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from indexed_data import DataError, IndexedDataset, build_train_valid_test_datasets
from tests.indexed_data.support import megatron, pair_bytes, texts_of, write_jsonl, write_sparse, write_with_megatron


@pytest.fixture
def prefix(index, tmp_path):
    return index(write_jsonl(tmp_path / "a.jsonl", ["one", "three", "seventeen"]))


@pytest.mark.parametrize("ending", ["idx", "bin"])
def test_a_file_cut_anywhere_is_refused_by_name(prefix, ending):
    path = Path(f"{prefix}.{ending}")
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(DataError, match=rf"out\.{ending} is cut short.*trainer index"):
            IndexedDataset(prefix)


@pytest.mark.parametrize("ending", ["idx", "bin"])
def test_a_missing_half_is_named(prefix, ending):
    Path(f"{prefix}.{ending}").unlink()
    with pytest.raises(DataError, match=rf"out\.{ending} does not exist"):
        IndexedDataset(prefix)


def test_other_tokens_under_an_old_description_are_refused(prefix):
    path = Path(f"{prefix}.bin")
    path.write_bytes(b"x" + path.read_bytes()[1:])
    with pytest.raises(DataError, match="are not the files that"):
        IndexedDataset(prefix)


def test_a_dataset_that_was_replaced_is_not_taken_for_the_one_in_use(prefix, index, tmp_path):
    sent = pickle.dumps(IndexedDataset(prefix))
    assert texts_of(pickle.loads(sent))[0] == "one"
    index(write_jsonl(tmp_path / "b.jsonl", ["two"]))
    with pytest.raises(DataError, match="replaced while in use"):
        pickle.loads(sent)


def test_the_description_records_sources_counts_and_checksums(prefix, tmp_path):
    stored = json.loads(Path(f"{prefix}.description.json").read_text())
    assert (stored["version"], stored["documents"], stored["tokens"], stored["tokenizer_name"]) == (1, 3, 20, "bytes")
    assert stored["sources"] == [{"path": str(tmp_path / "a.jsonl"), "bytes": (tmp_path / "a.jsonl").stat().st_size}]
    assert [stored["bin_sha256"], stored["idx_sha256"]] == [sha256(data).hexdigest() for data in pair_bytes(prefix)]


@pytest.mark.parametrize(("change", "message"), [({"version": 2}, "Upgrade"), ({"tokens": "many"}, "is damaged")])
def test_a_description_is_optional_but_a_bad_one_is_refused(prefix, change, message):
    path = Path(f"{prefix}.description.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DataError, match=message):
        IndexedDataset(prefix)
    path.unlink()
    assert texts_of(prefix) == ["one", "three", "seventeen"]


DOCUMENTS = [[1, 2, 3], [], [100], [4, 5, 6, 7]]


def documents_of(prefix):
    return [ids.tolist() for ids in IndexedDataset(prefix)]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_datasets_open_in_each_token_type(tmp_path, dtype):
    assert documents_of(write_with_megatron(tmp_path / "a", DOCUMENTS, dtype)) == DOCUMENTS


def test_megatrons_sentences_and_modes_open(tmp_path):
    builder = megatron().indexed_dataset.IndexedDatasetBuilder(str(tmp_path / "a.bin"), multimodal=True)
    builder.add_document(np.array([1, 2, 3]), [2, 1], modes=[0, 1])
    builder.finalize(str(tmp_path / "a.idx"))
    assert documents_of(tmp_path / "a") == [[1, 2], [3]]


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4"), (9, "<u4"), (10, "<u8")])
def test_fairseqs_layout_opens_and_samples(tmp_path, code, dtype):
    starts = [np.dtype(dtype).itemsize * start for start in (0, 3, 3, 4)]
    (tmp_path / "a.idx").write_bytes(struct.pack("<9sQBQ4i4q", b"MMIDIDX", 1, code, 4, 3, 0, 1, 4, *starts))
    np.array([1, 2, 3, 100, 4, 5, 6, 7], dtype).tofile(tmp_path / "a.bin")
    assert documents_of(tmp_path / "a") == DOCUMENTS
    [sample] = build_train_valid_test_datasets(tmp_path / "a", "100", [1], 7, 0)[0]
    assert sorted(sample["input_ids"].tolist()) == [1, 2, 3, 4, 5, 6, 7, 100]


def test_the_older_layout_is_named(tmp_path):
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + bytes(100))
    with pytest.raises(DataError, match=r"older TNTIDX format.*mmap"):
        IndexedDataset(tmp_path / "a")


def test_nothing_is_written_beside_data_in_a_read_only_folder(tmp_path, cache_dir):
    folder = tmp_path / "data"
    folder.mkdir()
    write_sparse(folder / "a", np.full(200_000, 3))
    folder.chmod(0o555)
    before = folder.stat().st_mtime_ns  # root could write all the same
    assert len(build_train_valid_test_datasets(folder / "a", "100", [0], 10, 0)[0]) == 59_999
    assert folder.stat().st_mtime_ns == before
    assert list(cache_dir.glob("mappings/*/doc_idx.npy"))
    folder.chmod(0o755)


def test_random_damage_to_an_index_is_refused_or_changes_no_token(tmp_path):
    random = np.random.default_rng(0)
    documents = [random.integers(0, 30_000, length).tolist() for length in random.integers(1, 9, 12)]
    path = Path(f"{write_with_megatron(tmp_path / 'a', documents)}.idx")
    whole = path.read_bytes()

    def attempt():
        """Returns whether the dataset is refused, and the most memory that reading it takes."""
        tracemalloc.start()
        try:
            assert documents_of(tmp_path / "a") == documents
            return False, tracemalloc.get_traced_memory()[1]
        except DataError as error:
            assert re.match(r".*/a\.(idx|bin) .*trainer index", str(error))
            return True, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    refusals = 0
    for _ in range(1500):
        at = random.integers(34 if random.random() < 0.4 else len(whole))
        removed, added = random.choice([(1, 1), (1, 1), (8, 8), (0, 1), (4, 0), (len(whole), 0)])
        path.write_bytes(whole[:at] + random.bytes(added) + whole[at + removed :])
        is_refused, peak = attempt()
        # Now and then, a path's parts make Python rebuild its table of interned strings, which can take 15 MB.
        assert peak < 5_000_000 or attempt()[1] < 5_000_000
        refusals += is_refused
    assert refusals > 1450
