"""`trainer doctor`, `trainer new recipe` and `trainer schema`, here and in a fresh environment."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.harness.runs import ROOT, records
from trainer_core import Recipe
from trainer_core.cli import main
from trainer_core.cli.new_recipe import STARTERS

SHIPPED = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml") if path.stem not in STARTERS)


def test_doctor_trains_on_every_engine(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    found = re.findall(r"^ok +(\w+) +3 steps on \d \w+ ranks?, (loss .*)$", printed, re.MULTILINE)
    assert {"bmtrain", "deepspeed", "pytorch"} <= dict(found).keys()
    assert len(set(dict(found).values())) == 1
    assert re.search(r"shared memory .* free in /dev/shm", printed)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_new_recipe_is_the_shipped_one_and_fits_its_schema(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "recipe", name]) == 0
    assert Recipe.load(f"{name}.yaml").model_dump() == Recipe.load(ROOT / "recipes" / f"{name}.yaml").model_dump()
    text = Path(f"{name}.yaml").read_text()
    schema = json.loads(Path(re.search(r"\$schema=(.*)", text)[1]).read_text())
    # Editors read YAML 1.2, in which 4e-3 is a number.
    jsonschema.validate(yaml.safe_load(re.sub(r"(?<![\w.])(\d+)e-", r"\1.0e-", text)), schema)


def test_new_overwrites_nothing_and_suggests_a_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("llama_pretrain.yaml").write_text("mine")
    assert main(["new", "recipe", "llama_pretrain"]) == main(["new", "recipe", "lama_pretrain"]) == 2
    assert Path("llama_pretrain.yaml").read_text() == "mine"
    assert "did you mean llama_pretrain?" in capsys.readouterr().err


def test_the_schema_knows_units_and_plugins_and_refuses_slips(capsys):
    assert main(["schema"]) == 0
    checker = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    checker.check_schema(checker.schema)
    checker.validate({"train": {"tokens": "20B"}, "model": {"freeze": "embed_tokens"}, "observers": {"wandb": True}})
    for slip in ({"train": {"step": 1}}, {"backends": {"bmtrain": {"zero_stage": 1}}}, {"optimizer": {"lr": -1}}):
        assert not checker.is_valid(slip), slip


@pytest.mark.exhaustive
def test_a_fresh_install_trains_on_every_engine_after_the_doctors_commands(tmp_path):
    """Installs what is committed, as the wheel that pip builds from the repository."""
    (here := tmp_path / "empty").mkdir()
    programs = tmp_path / "venv" / "bin"
    variables = os.environ | {"PATH": f"{programs}:{os.defpath}", "PIP_CONSTRAINT": str(ROOT / "constraints-cpu.txt")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile torch's sources again

    def run(*command, status=0):
        done = subprocess.run(command, cwd=here, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    run(sys.executable, "-m", "venv", programs.parent)
    run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    (package,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(package).namelist()
    assert {f"{top}/py.typed" for top in ("trainer_core", "trainer_backends", "indexed_data")} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    assert {f"trainer_core/cli/templates/recipes/{name}" for name in ("lora.yaml", "rewards.py.in")} <= set(names)
    run("pip", "install", "--no-compile", package)
    run("trainer", "new", "recipe", "llama_pretrain")

    def trains(env):
        run("trainer", "launch", "llama_pretrain.yaml", "--env", env, "--stop-at", "20", f"run_dir={env}")
        first, last = records(here / env)
        assert last["loss"] < first["loss"] < 5.5

    trains("pytorch")
    commands = dict(re.findall(r"^missing +(\w+) .*; run: (.*)$", run("trainer", "doctor"), re.MULTILINE))
    for env in ("bmtrain", "deepspeed"):
        assert commands[env] in run("trainer", "launch", "llama_pretrain.yaml", "--env", env, status=2)
        run(*shlex.split(commands[env]))
        trains(env)
    run("trainer", "report", "pytorch", "bmtrain", "deepspeed")
    assert "Training loss" in (here / "report.html").read_text()
