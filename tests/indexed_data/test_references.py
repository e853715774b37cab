"""Agreement with files and readers that other projects made."""

import io

import numpy as np
import pytest

from indexed_data import build_train_valid_test_datasets
from tests.indexed_data.support import END, megatron, shared


@pytest.mark.parametrize("array", ["doc_idx", "sample_idx", "shuffle_idx"])
@pytest.mark.parametrize(("part", "name", "samples"), [(0, "train", 90), (1, "valid", 10)])
def test_mappings_equal_flagais_files(array, part, name, samples):
    prefix = shared("flagai_indexed") / "demo_text_document"
    dataset = build_train_valid_test_datasets(prefix, "90,10", [90, 10], 1024, 2023)[part]
    ours = io.BytesIO()
    np.save(ours, getattr(dataset.mappings, array))
    theirs = prefix.with_name(f"{prefix.name}_{name}_indexmap_{samples}ns_1024sl_2023s_{array}.npy")
    assert ours.getvalue() == theirs.read_bytes()


def test_flagais_demo_has_its_known_lengths_and_first_sample():
    prefix = shared("flagai_indexed") / "demo_text_document"
    train, valid, test = build_train_valid_test_datasets(prefix, "90,10", [90, 10], 1024, 2023)
    assert (len(train), len(valid), test) == (94, 10, None)
    assert train[0]["input_ids"][:3].tolist() == [262, 11192, 286]
    assert train[0]["input_ids"].shape == (1025,)


def test_megatron_reads_what_we_index(index):
    source = shared("tinyshakespeare.txt")
    theirs = megatron().indexed_dataset.IndexedDataset(str(index(source, "--text-unit", "paragraph")))
    paragraphs = [text.strip("\n") for text in source.read_text().split("\n\n") if text.strip()]
    assert len(theirs) == len(paragraphs) > 7000
    assert [theirs[number].tolist() for number in range(len(theirs))] == [[*p.encode(), END] for p in paragraphs]
    assert theirs.document_indices.tolist() == list(range(len(paragraphs) + 1))
