import os
from pathlib import Path

import pytest
import yaml

from tests.harness.runs import Tiny
from trainer_core.cli import main
from trainer_core.recipe.changes import flattened


@pytest.fixture(autouse=True)
def _trackers_send_nothing(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)


@pytest.fixture
def convert(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def converted(config, *flags):
        if not isinstance(config, Path):
            Path("theirs.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        capsys.readouterr()
        assert main(["convert", str(config if isinstance(config, Path) else "theirs.yaml"), *flags]) == 0
        Path("ours.yaml").write_text(text := capsys.readouterr().out)
        dropped = [line.split()[1].rstrip(":") for line in text.partition("# Dropped:\n")[2].splitlines()]
        return dict(flattened(yaml.safe_load(text))), dropped

    return converted
