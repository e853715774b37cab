"""One message with the fix, status 2, and nothing left behind."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.harness.runs import ROOT, Tiny
from trainer_core import Recipe
from trainer_core.cli import main


@pytest.fixture
def refused(tmp_path, capsys):
    tiny = Tiny(tmp_path)

    def launch(*arguments, path=None):
        capsys.readouterr()
        assert main(["launch", path or tiny.file(), *arguments]) == 2
        assert not tiny.run.exists()
        message = capsys.readouterr().err
        assert message.count("error:") == 1 and "Traceback" not in message
        return message

    return launch


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["optimizer.lrr=1"], "optimizer.lrr: unknown key; did you mean optimizer.lr?"),
        (["train.seq_len=8"], "did you mean data.seq_len?"),
        (["train.steps=many"], "train.steps: should be a valid integer, not 'many'"),
        (["train.steps=null"], "give the run a length"),
        (["data.train=nowhere.jsonl"], "nowhere.jsonl"),
        (["model.path=./nowhere"], "model.path: there is no folder"),
        (["--env", "bmtrian"], "did you mean bmtrain?"),
        (["task=pretrian"], "did you mean pretrain?"),
        (["--env=bmtrain", "backends.bmtrain.zero_stage=1"], "backends.bmtrain.zero_stage: should be 2 or 3"),
        (["data.split=999,1"], "the valid split"),
        (["model.config.hidden_sise=8"], "did you mean hidden_size?"),
        (["model.config.hidden_size=64"], "remove the change that resizes it"),
        (["model.freeze=embed_token"], "did you mean embed_tokens?"),
        (["model.path=null", "model.config={model_type: gpt2, vocab_size: 100, n_layer: 1}"], "bytes"),
        (["optimizer.name=adamx"], "there is no optimizer adamx"),
        (["optimizer.args.momentum=0.9"], "optimizer.args: adamw cannot take a step"),
        (["--nproc=4", "backends.pytorch.tensor_parallel=4"], "num_key_value_heads, 2; the nearest that works is 2"),
        (["--nproc=3", "backends.pytorch.tensor_parallel=2"], "use --nproc 4"),
        (["--stop-after", "soon"], "write it with units"),
        (["--allow-change", "optimizer.lrr"], "did you mean optimizer.lr?"),
        (["--from", "nowhere"], "nowhere is not a folder"),
        (["--nnodes", "2"], "needs --rendezvous"),
        (["plugins=[missing.py]"], "plugins: cannot load missing.py"),
        (
            [
                "checkpoint.keep=all",
                "model.path=null",
                "model.config={model_type: llama, num_hidden_layers: 99, hidden_size: 65536}",
            ],
            "make room",
        ),
    ],
)
def test_refusals(refused, arguments, expected):
    assert expected in refused(*arguments)


@pytest.mark.parametrize("ending", ["idx", "bin"])
def test_a_cut_dataset(refused, tmp_path, ending):
    path = tmp_path / f"corpus.{ending}"
    path.write_bytes(path.read_bytes()[:-10])
    assert str(path) in refused()


@pytest.mark.parametrize("env", ["bmtrain", "deepspeed"])
def test_an_uninstalled_engine_gives_its_install_command(refused, monkeypatch, env):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr("sys.executable", "/my env/python")
    assert "is not installed; run: '/my env/python' -m pip install " in refused("--env", env)


def test_every_problem_is_named_at_once_with_its_line(refused, tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text("task: pretrain\nmodel: {path: m}\ndata:\n  train: d\n  seq_length: 8\ntrain:\n  steps: -1\n")
    message = refused(path=str(path))
    assert f"{path}:5: data.seq_length: unknown key; use data.seq_len" in message
    assert f"{path}:7: train.steps" in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"gradient_clipping": 5}', "gradient_clipping: 5 in"),
        ('{"zero_optimization": {"stage": 3}}', "contradicts backends.deepspeed.zero_stage"),
        ('{"fp16": {"enabled": true}}', "contradicts train.precision"),
        ('{"zero_optimization": {"zero_quantized_gradients": true}}', "is not a tuning key"),
        ('{"zero_optimization": {"reduce_bucket_size": "big"}}', "is not a size"),
        ('{"a": 1,}', "line 1"),
    ],
)
def test_a_deepspeed_config_that_contradicts_the_recipe(refused, tmp_path, content, expected):
    (tmp_path / "ds.json").write_text(content)
    assert expected in refused("--env=deepspeed", f"backends.deepspeed.config={tmp_path / 'ds.json'}")


def test_a_folder_that_holds_something_else_is_left_alone(refused, tmp_path):
    assert "but no run" in refused(f"run_dir={tmp_path / 'start'}", "--fresh")
    assert not list((tmp_path / "start").glob(".*"))


@pytest.mark.parametrize("arguments", [["--help"], ["launch", "recipes/llama_pretrain.yaml", "data.train=nowhere"]])
def test_help_and_recipe_errors_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "trainer_core", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == (0 if "--help" in arguments else 2)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "transformers", "numpy"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipes_as_people_save_them(tmp_path, encoding):
    text = "task: pretrain\r\nmodel: {path: m}\r\ndata: {train: d}\r\ntrain: {tokens: 2B}\r\noptimizer: {lr: 1e-4}\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    recipe = Recipe.load(tmp_path / "mine.yaml", ["optimizer.eps=1e-6"])
    assert (recipe.optimizer.lr, recipe.optimizer.eps, recipe.train.tokens) == (1e-4, 1e-6, 2 * 10**9)
    assert recipe.run_dir == "runs/mine"


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("llama*pretrain*.yaml")), ids=lambda path: path.name)
def test_shipped_pretraining_recipes_load(path):
    recipe = Recipe.load(path)
    assert recipe.task == "pretrain" and Path(recipe.run_dir).name == path.stem
