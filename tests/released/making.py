"""What the scripts that write fixtures share. Run each as `python make_COMMIT.py FOLDER`, with that commit first on
PYTHONPATH."""

import json
import shutil
import subprocess
import sys
from pathlib import Path


def trainer(*words):
    subprocess.run([sys.executable, "-P", "-m", "trainer_core", *words], check=True)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def stop_part_way(name, step):
    """Leaves the run stopped at that step. `NAME.json` holds the losses with which this commit goes on to its end."""
    trainer("launch", f"{name}.yaml", "--stop-at", str(step))
    shutil.copytree(f"runs/{name}", "stopped", ignore=shutil.ignore_patterns("logs", "model", ".lock"))
    trainer("launch", f"{name}.yaml")
    records = map(json.loads, Path(f"runs/{name}/metrics.jsonl").read_text().splitlines())
    Path(f"{name}.json").write_text(json.dumps([record["loss"] for record in records]) + "\n")
    shutil.rmtree(f"runs/{name}")
    Path("stopped").rename(f"runs/{name}")
