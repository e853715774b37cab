"""Input that once gave a traceback, no answer, or another meaning."""

import json
import resource
import shutil
import subprocess
import sys

import pytest

from tests.finetuning.support import Job
from tests.harness.runs import TINY, Tiny, merged
from trainer_core import Recipe, RunError, UserError
from trainer_core.cli import main

RECIPE = "task: pretrain\nmodel: {config: {model_type: llama}}\ndata: {train: x}\ntrain: {steps: 1}\n"
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10))


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path)


def test_recipes_past_a_limit_get_one_line_without_torch(tmp_path):
    for name, text in {"good": RECIPE, "aliases": ALIASES, "nested": "a: " + "[" * 1000, "large": ""}.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(200 * 10**6)
    cases = [
        *(([command, "aliases"], "200,000 values") for command in ("launch", "convert")),
        *(([command, "nested"], "32 levels") for command in ("launch", "convert")),
        (["launch", "large"], "larger than 4 MiB"),
        (["launch", "/dev/zero"], "larger than 4 MiB"),
        (["launch", "good", "tasks.a=" + "[" * 1000], "32 levels"),
        (["launch", "good", "train.steps=1T"], "train.steps: should be less than or equal to 10000000000"),
        (["launch", "good", "seed=" + "9" * 5000], "seed"),
        (["plan", "good", "model.config.hidden_size=1000000"], "hidden_size is 1,000,000, and the most is 65,536"),
        (["launch", "good", "run_dir=ftp://b/r"], "run_dir: ftp:// is not supported"),
        (["index", "good", "--tokenizer", "bytes", "--output", "ftp://b/r"], "ftp:// is not supported"),
        (["launch", "good", "data.train=\x1b[2Jx"], "\\x1b[2Jx"),
    ]
    code = f"from trainer_core.cli import main, sys; print({{main(w) for w, _ in {cases!r}}}, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["{2}", "False"], done.stderr
    for line, (_, expected) in zip(done.stderr.splitlines(), cases, strict=True):
        assert expected in line
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize("text", ["runs/exp #2", "#2", "&a b", "!x", "--- a", "a\nb", "|"])
def test_an_override_is_never_cut(tmp_path, text):
    (tmp_path / "r.yaml").write_text(RECIPE)
    assert Recipe.load(tmp_path / "r.yaml", [f"run_dir={text}"]).run_dir == text
    with pytest.raises(UserError, match="has more text after"):
        Recipe.load(tmp_path / "r.yaml", ["run_dir='a' #2"])


def test_another_trainers_config_is_not_converted_as_flagais(tmp_path, capsys):
    (tmp_path / "c.yml").write_text("model_name_or_path: a/b\nlora_r: 8\nweight_decay: 0.0\nfp16: true\n")
    assert main(["convert", str(tmp_path / "c.yml")]) == 2
    assert "a config of TRL" in capsys.readouterr().err


def test_a_plan_for_two_trillion_tokens_builds_no_mapping(tiny, capsys, monkeypatch):
    monkeypatch.setenv("ENVTRAINER_CACHE", str(tiny.folder / "cache"))
    words = [tiny.file(), "train.tokens=2T", "train.global_batch=1024"]
    capsys.readouterr()
    assert main(["plan", *words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == -(-2 * 10**12 // (1024 * 16))
    assert not (tiny.folder / "cache" / "mappings").exists()
    assert main(["launch", *words]) == 2
    assert "Shorten the run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "lora", "guessed"),
    [("dpo", None, False), ("dpo", {}, False), ("reward", None, False), ("sft", None, True)],
)
def test_a_plan_measures_or_says_that_it_guesses(tmp_path, capsys, task, lora, guessed):
    (plugin := tmp_path / "looks.py").write_text(
        "from trainer_core import hookimpl\n@hookimpl\ndef trainer_model_built(model):\n"
        "    model.model.norm.register_forward_hook(lambda _, __, out: out if out.sum() > 0 else -out)\n"
    )
    job = Job(tmp_path, task, TINY, model={"lora": lora}, plugins=[str(plugin)] * guessed)
    (tmp_path / "r.yaml").write_text(json.dumps(job.values))
    assert main(["plan", str(tmp_path / "r.yaml")]) == 0
    assert ("rough guess" in capsys.readouterr().out) == guessed


def test_a_model_that_cannot_be_written_gets_one_line(tiny):
    from trainer_core import EnvTrainer, hookimpl

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsTheDisk:
        @hookimpl
        def trainer_checkpoint_saved(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    try:
        with pytest.raises(RunError, match=r"cannot write .*model: .*make room"):
            EnvTrainer(tiny.recipe(train={"steps": 1}, observers={"console": False}), plugins=[FillsTheDisk()]).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    tiny.fit(train={"steps": 1})
    tiny.finished_model()


@pytest.mark.exhaustive
def test_a_blend_of_a_thousand_corpora_needs_few_descriptors_and_its_names_are_only_shown(tiny, capsys):
    blend = [{"path": str(tiny.folder / f"c{n}"), "weight": 1 + n % 3, "name": f"\x1b[31m{n}"} for n in range(1000)]
    for corpus in blend:
        for ending in ("bin", "idx"):
            shutil.copyfile(tiny.folder / f"corpus.{ending}", f"{corpus['path']}.{ending}")
    tiny.values = merged(tiny.values, {"data": {"train": blend, "split": "100"}})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert [len(tiny.fit(train={"steps": steps})) for steps in (1, 2)] == [1, 2]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "\x1b" not in capsys.readouterr().out
