import json
from pathlib import Path

from tests.indexed_data.support import shared, write_jsonl
from trainer_core.cli.inspect_dataset import show


def report_of(prefix, capsys, status):
    capsys.readouterr()
    assert show(str(prefix), as_json=True) == status
    return json.loads(capsys.readouterr().out)


def test_counts_lengths_and_decoded_samples(index, tmp_path, capsys):
    prefix = index(write_jsonl(tmp_path / "a.jsonl", ["a", "bc", "", "déjà vu"]))
    report = report_of(prefix, capsys, 0)
    assert (report["documents"], report["tokens"], report["whole"]) == (3, 15, True)
    assert [tuple(row.values()) for row in report["lengths"]["histogram"]] == [(2, 3, 2), (4, 7, 0), (8, 15, 1)]
    assert show(str(prefix), as_json=False) == 0
    printed = capsys.readouterr().out
    for expected in ("15 tokens in 3 documents", "1 empty document", "'déjà vu<|endoftext|>'", "checksums match"):
        assert expected in printed


def test_a_foreign_dataset_is_shown_as_ids(capsys):
    assert show(str(shared("flagai_indexed") / "demo_text_document"), as_json=False) == 0
    assert "33,063 tokens in 20 documents" in capsys.readouterr().out


def test_one_changed_byte_anywhere_is_found(index, tmp_path, capsys):
    prefix = index(write_jsonl(tmp_path / "a.jsonl", ["x" * 3_000_000]))
    with Path(f"{prefix}.bin").open("r+b") as file:
        file.seek(70_000)  # between two of the blocks that opening samples
        file.write(b"y")
    [fault] = report_of(prefix, capsys, 2)["faults"]
    assert "out.bin has changed" in fault


def test_a_dataset_that_does_not_open_is_reported_in_json_too(index, tmp_path, capsys):
    prefix = index(write_jsonl(tmp_path / "a.jsonl", ["x"]))
    Path(f"{prefix}.bin").write_bytes(b"")
    assert "is cut short" in report_of(prefix, capsys, 2)["faults"][0]
