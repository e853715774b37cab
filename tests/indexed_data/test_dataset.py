import os
from pathlib import Path

import pytest

from indexed_data import DataError, IndexedDataset
from tests.indexed_data.support import write_jsonl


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
