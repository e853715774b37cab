"""Each tutorial, followed from an empty folder: every file that it shows is saved, and every command is run."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness.runs import ROOT, hub_model, records
from trainer_core.cli import main

TUTORIALS = sorted(path.stem for path in (ROOT / "docs/tutorials").glob("*.md"))
# What the short version adds to each launch.
SHORTER = {
    "pretrain": ["train.steps=4", "eval.max_samples=2"],
    "fine-tune": ["train.steps=2", "train.global_batch=1", "eval.max_samples=1", "model.config.num_hidden_layers=1"],
    "reward-function": ["train.steps=1", "train.global_batch=3", "eval.max_samples=2"],
    "backend": ["plugins=[flat/envtrainer_flat.py]", "data.max_rows=20"],
}


def commands(name):
    """Saves each file as the reader comes to it."""
    text = (ROOT / "docs/tutorials" / f"{name}.md").read_text()
    for model in set(re.findall(r"HuggingFaceTB/[\w-]+", text)):
        hub_model(model)
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        if language == "bash":
            yield from block.splitlines()
        elif language != "text":
            Path(re.match(r"# (\S+)\n", block)[1]).write_text(block)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a command in an environment on top of this one, so that `pip install` leaves this one as it is."""
    venv.create(tmp_path / "venv")
    (own,) = tmp_path.glob("venv/lib/*/site-packages")
    (own / "under.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    modules = {"trainer": "trainer_core", "pip": "pip", "pytest": "pytest"}
    functions = "".join(f'{name}() {{ python -m {module} "$@"; }}\n' for name, module in modules.items())
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")

    def run(line):
        if line.startswith("llama-cli") and not shutil.which("llama-cli"):
            pytest.skip("all but the last command ran, and that needs llama.cpp's llama-cli on the PATH")
        variables = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["bash", "-c", functions + line], env=variables, text=True, errors="replace", **streams)
        print(f"$ {line}\n{done.stdout}")
        if line.endswith("# this fails"):
            assert done.returncode == 1 and "Broken promise" in done.stdout
        else:
            assert done.returncode == 0
        return done.stdout

    return run


@pytest.mark.parametrize("name", TUTORIALS)
def test_shortened(name, shell, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k each_method")
    for line in commands(name):
        ours = re.fullmatch(r'(?:echo "(.*)" \| )?trainer (.*)', line)
        if not ours:
            shell(line)
            continue
        words = shlex.split(re.sub(r"--stop-at (\d)\d+", r"--stop-at \1", ours[2]))
        if words[0] == "launch":
            words += SHORTER[name]
        if words[0] == "chat" and "--max-new-tokens" not in words:
            words.append("--max-new-tokens=2")
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{ours[1]}\n".encode())))
        assert main(words) == 0, line


def whole(name, shell):
    return "\n".join(map(shell, commands(name)))


@pytest.mark.exhaustive
def test_pretraining_learns_on_both_engines(shell):
    whole("pretrain", shell)
    losses = [record["loss"] for record in records("runs/llama", "eval")]
    assert losses == sorted(losses, reverse=True) and len(losses) == 3 and losses[-1] < 2


@pytest.mark.exhaustive
def test_the_fine_tuned_model_answers_in_llama_cpp(shell):
    shown = whole("fine-tune", shell)
    assert float(re.search(r"exact_match (\S+)", shown)[1]) >= 0.9
    assert json.dumps({"drink": "espresso", "size": "small", "count": 6}) in shown.rpartition("six small")[2]


@pytest.mark.exhaustive
def test_the_reward_rises(shell):
    whole("reward-function", shell)
    first, *_, last = records("runs/largest", "eval")
    assert first["reward"] < 0.3 and last["reward"] > 0.7


@pytest.mark.exhaustive
def test_the_backend_passes_the_kit_and_trains(shell):
    whole("backend", shell)
    assert [record["step"] for record in records("runs/pretrain")] == [10, 20, 30]
