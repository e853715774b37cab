"""A killed job continues, and never shows a reader half of one dataset and half of another."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from indexed_data import DataError, IndexedDataset
from indexed_data.indexing import draft
from indexed_data.prefix import files_of
from tests.indexed_data.support import pair_bytes, random_texts, texts_of, write_jsonl

# `trainer index`, with small batches and a journal entry after each.
QUICK_TO_SAVE = """
import sys
from indexed_data.indexing import batches, draft
from trainer_core.cli import main
batches._BATCH_RECORDS, draft._SAVE_EVERY_SECONDS = 10, 0
sys.exit(main())
"""


@pytest.fixture
def eager_journal(monkeypatch):
    monkeypatch.setattr("indexed_data.indexing.batches._BATCH_RECORDS", 10)
    monkeypatch.setattr(draft, "_SAVE_EVERY_SECONDS", 0)


def documents_done(journal: Path) -> int:
    with suppress(FileNotFoundError):
        return json.loads(journal.read_bytes())["marks"][-1]["documents"]
    return 0


def test_a_job_killed_at_random_moments_ends_with_the_bytes_of_an_unbroken_one(index, tmp_path):
    sources = [write_jsonl(tmp_path / f"{seed}.jsonl", [*random_texts(seed, 1500), 7, ""]) for seed in range(3)]
    unbroken = index(*sources, "--skip-bad", output="unbroken")
    prefix = index(write_jsonl(tmp_path / "earlier.jsonl", ["earlier"]))
    command = [sys.executable, "-c", QUICK_TO_SAVE, "index", *sources, "--skip-bad", "--workers", "2"]
    command += ["--output", prefix, "--tokenizer", "bytes"]
    journal = tmp_path / ".out.partial" / "journal.json"

    for target in sorted(random.Random(0).sample(range(10, 3500), 5)):
        job = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        before = documents_done(journal)
        while (done := documents_done(journal)) <= max(target, before):
            assert done >= before, "it started over"
            assert job.poll() is None
            time.sleep(0.001)
        workers = psutil.Process(job.pid).children()
        job.kill()
        job.wait()
        assert workers
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                deadline = time.monotonic() + 30
                while worker.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline, "a worker outlived the job"
                    time.sleep(0.01)
        assert texts_of(prefix) == ["earlier"]

    last = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Continuing after" in last.stderr
    assert [path.read_bytes() for path in files_of(prefix)] == [path.read_bytes() for path in files_of(unbroken)]
    assert not journal.parent.exists()


def test_a_kill_before_any_rename_or_removal_shows_no_mixture_and_is_made_good(index, tmp_path, monkeypatch):
    old = write_jsonl(tmp_path / "old.jsonl", ["a", "bbb"])
    new = write_jsonl(tmp_path / "new.jsonl", ["ccc", "d"])  # of the same size, so a mixture would open
    expected = {name: pair_bytes(index(source, output=name)) for name, source in (("old", old), ("new", new))}
    index(old, output="live/out")
    snapshots = []

    def photographed(operation):
        def run(*arguments, **options):
            snapshots.append(shutil.copytree(tmp_path / "live", tmp_path / f"moment-{len(snapshots)}"))
            return operation(*arguments, **options)

        return run

    with monkeypatch.context() as patches:
        for name in ("replace", "unlink", "rmdir"):
            patches.setattr(os, name, photographed(getattr(os, name)))
        index(new, output="live/out")

    seen = set()
    for folder in snapshots:
        if (folder / "out.idx").exists():
            seen.add(next(name for name, pair in expected.items() if pair == pair_bytes(folder / "out")))
            IndexedDataset(folder / "out")
        else:
            seen.add("neither")
            with pytest.raises(DataError, match="is not finished"):
                IndexedDataset(folder / "out")
        assert pair_bytes(index(new, output=folder / "out")) == expected["new"]
        assert sorted(path.name for path in folder.iterdir()) == [
            f"out.{end}" for end in ["bin", "checksums", "description.json", "idx", "origins"]
        ]
    assert seen == {"old", "neither", "new"}


def test_a_reader_that_is_overtaken_by_a_writer_refuses(index, tmp_path, monkeypatch):
    prefix = index(write_jsonl(tmp_path / "old.jsonl", ["a", "bbb"]))
    map_tokens = IndexedDataset._map_tokens

    def after_a_new_job(self, path):
        monkeypatch.setattr(IndexedDataset, "_map_tokens", map_tokens)
        index(write_jsonl(tmp_path / "new.jsonl", ["ccc", "d"]))
        return map_tokens(self, path)

    monkeypatch.setattr(IndexedDataset, "_map_tokens", after_a_new_job)
    with pytest.raises(DataError, match="was replaced while"):
        IndexedDataset(prefix)


@pytest.fixture
def stopped(index, tmp_path, eager_journal):
    """Two files, and a job that stopped at a bad row late in the second."""
    first = write_jsonl(tmp_path / "a.jsonl", random_texts(0, 50))
    second = write_jsonl(tmp_path / "b.jsonl", [*random_texts(1, 35), 7, "last"])
    with pytest.raises(DataError, match=r"line 36.*The work so far is kept"):
        index(first, second, "--workers", 1)
    return first, second


def test_skipping_a_bad_row_goes_on_from_just_before_it(index, stopped, capsys):
    assert texts_of(index(*stopped, "--skip-bad")) == [*random_texts(0, 50), *random_texts(1, 35), "last"]
    assert "Continuing after 80 documents" in capsys.readouterr().err


def test_mending_a_file_keeps_only_the_work_before_it(index, stopped, capsys):
    write_jsonl(stopped[1], ["mended"])
    assert texts_of(index(*stopped)) == [*random_texts(0, 50), "mended"]
    assert "Continuing after 50 documents" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["input", "settings", "tokens"])
def test_work_that_no_longer_applies_is_not_used(index, stopped, tmp_path, capsys, change):
    flags = ["--skip-bad", "--bos"] if change == "settings" else ["--skip-bad"]
    if change == "input":
        write_jsonl(stopped[0], reversed(random_texts(0, 50)))
    if change == "tokens":
        with (tmp_path / ".out.partial" / "new.bin").open("r+b") as file:
            file.write(b"?")
    assert pair_bytes(index(*stopped, *flags)) == pair_bytes(index(*stopped, *flags, output="fresh"))
    assert "Starting over" in capsys.readouterr().err


def test_a_file_that_grows_while_it_is_read_is_refused(index, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    stored_marks = draft.Draft._stored_marks
    monkeypatch.setattr(draft.Draft, "_stored_marks", lambda self: write_jsonl(source, "ab") and stored_marks(self))
    with pytest.raises(DataError, match="changed while it was being indexed"):
        index(source)
