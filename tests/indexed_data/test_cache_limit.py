"""The cache's size limit, and `trainer cache`."""

import json
import subprocess
import sys

import pytest

from indexed_data import DataError
from indexed_data.cache import cached_folder
from trainer_core.cli import main

USER = """
import sys
from indexed_data.cache import cached_folder
for key in sys.argv[1:]:
    cached_folder("kind", key, lambda folder: (folder / "data").write_bytes(bytes(100_000)))
print(flush=True)
input()
"""


def start(*keys):
    process = subprocess.Popen([sys.executable, "-c", USER, *keys], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_the_least_recently_used_entries_go_unless_a_job_uses_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENVTRAINER_CACHE", str(tmp_path))
    monkeypatch.setenv("ENVTRAINER_CACHE_SIZE", "450K")

    def kept():
        return "".join(sorted(file.parent.name for file in tmp_path.glob("kind/*/data")))

    running = start("a")
    for keys in ("bcd", "b", "e"):
        start(*keys).communicate(b"\n")
    assert kept() == "abde"
    assert main(["cache", "--clear", "--json"]) == 0 and kept() == "a"
    found = json.loads(capsys.readouterr().out)
    assert found["removed"] // 100_000 == 3 and found["in_use"] == found["bytes"] == found["kinds"]["kind"]
    running.kill()
    running.communicate()
    assert main(["cache", "--clear"]) == 0 and not kept()
    monkeypatch.setenv("ENVTRAINER_CACHE_SIZE", "lots")
    with pytest.raises(DataError, match="ENVTRAINER_CACHE_SIZE=lots is not a size"):
        cached_folder("kind", "f", print)
