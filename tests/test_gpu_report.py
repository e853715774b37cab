import sys

import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import Check


def test_the_report_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    checks = [
        Check("Fails", ["-c", "raise ValueError('the cause')"], 60),
        Check("Hangs", ["-c", "import time; print('so far'); time.sleep(600)"], 5),
        Check("Works", ["-c", "print('## not a heading')"], 60),
    ]
    monkeypatch.setattr(gpu_report, "parts", lambda *_: {1: checks[:2], 2: checks[2:]})
    monkeypatch.setattr(sys, "argv", ["gpu_report", "--output", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit, match="True"):
        gpu_report.main()
    text = (tmp_path / "report.md").read_text()
    assert [line.rpartition(" (")[0] for line in text.splitlines() if line.startswith("## ")] == [
        "## Part 1. Fails: FAILED with status 1",
        "## Part 1. Hangs: FAILED to end in time",
        "## Part 2. Works: passed",
    ]
    assert "ValueError: the cause" in text and "so far" in text
