"""The manual's commands run, its links lead somewhere, and its generated pages are current.

The commands for several machines run in tests/core/test_nodes.py, and the tutorials in tests/test_tutorials.py.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pyarrow
import pytest
from transformers import AutoConfig, AutoModelForCausalLM, T5Config, T5ForConditionalGeneration

from indexed_data.tokenizer import load_tokenizer
from tests.grpo.support import Grpo
from tests.harness.runs import ROOT, TINY, Tiny, records
from trainer_core.cli import _parse, main

DOCS, GUIDES = ROOT / "docs", ROOT / "docs/guides"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
SLOW = ("results.md", "exact.md", "engines.md")
PLUGINS = GUIDES / "plugins.md"
# These install a package, and have tests of their own.
WITH_PACKAGES = ("backends.md", "tasks.md")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def commands(text, language="bash"):
    lines = "".join(blocks(text, language)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("trainer ")]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


@pytest.mark.parametrize("page", ["recipe", "cli", "api"])
def test_the_generated_reference_is_current(page):
    reference = runpy.run_path(ROOT / f"scripts/{page}_reference.py")["reference"]()
    assert (DOCS / f"reference/{page}.md").read_text() == reference, "run make docs"


def test_the_site_builds_strictly_and_a_broken_link_fails_it(tmp_path):
    for name in ("docs", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("mkdocs.yml", "CHANGELOG.md", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, tmp_path)

    def build():
        return subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=tmp_path, capture_output=True, text=True)

    assert (built := build()).returncode == 0, built.stderr
    assert "Context parallelism" in (tmp_path / "site/search/search_index.json").read_text()
    with (tmp_path / "docs/index.md").open("a") as file:
        file.write("\n[A heading that is gone](guides/sft.md#gone)\n")
    assert (broken := build()).returncode == 1 and "#gone" in broken.stderr


def assert_leads_somewhere(page, anchor):
    assert page.exists(), page
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M) if anchor else []
    assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_flags(page):
    """The links are followed as a repository browser follows them."""
    text = page.read_text().replace("$SLURM_ARRAY_TASK_ID", "0")
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        assert_leads_somewhere(page.parent / target if target else page, anchor)
    for words in commands(text, "(?:ba)?sh"):
        assert _parse(words[: words.index(">")] if ">" in words else words).run


def test_the_pages_that_the_source_names_exist():
    folders = ("trainer_core", "indexed_data", "backends", "benchmarks", "recipes", "scripts")
    files = [file for name in folders for kind in ("py", "yaml", "in") for file in (ROOT / name).rglob(f"*.{kind}")]
    named = {link for file in files for link in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text())}
    assert named
    for page, anchor in named:
        assert_leads_somewhere(ROOT / page, anchor)


def stand_ins(text):
    """Tiny models in place of the hub's, and the files that a reader would bring."""
    t5 = T5Config(vocab_size=257, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    models = {
        "tiny": AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY)),
        "t5": T5ForConditionalGeneration(t5),
    }
    for name, model in models.items():
        model.save_pretrained(name)
        load_tokenizer("bytes").save(name)
    shutil.copy(ROOT / "trainer_core/model/plain_chat.jinja", "tiny/chat_template.jinja")
    shutil.copytree("tiny", "NEW")
    shutil.copytree(ROOT / "recipes", "recipes")
    for name, page in {"chats": "sft", "pairs": "reward", "ratings": "kto", "reviews": "classify"}.items():
        rows = blocks((GUIDES / f"{page}.md").read_text(), "json")[0]
        Path(f"{name}.jsonl").write_text("".join(rows.replace('?"', f'? ({number})"') for number in range(20)))
    for path, field in (("web/a.jsonl.zst", "text"), ("code/a.jsonl", "content")):
        Path(path).parent.mkdir()
        with pyarrow.output_stream(path) as file:
            file.write((json.dumps({field: "some words " * 60}) + "\n").encode() * 200)
    text = re.sub(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?|distilbert/distilbert-base-uncased", "./tiny", text).replace(
        "google-t5/t5-small", "./t5"
    )
    for block in blocks(text, "yaml"):
        if named := re.match(r"# (\S+\.yaml)\n", block):
            Path(named[1]).write_text(block)
    return text.replace("$SLURM_ARRAY_TASK_ID/64", "0/1").replace("$SLURM_ARRAY_TASK_ID", "0")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exhaustive] * (page.name in SLOW))
        for page in PAGES
        if page.name not in WITH_PACKAGES and page.parent.name != "tutorials" and commands(page.read_text())
    ],
    ids=name_of,
)
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = commands(stand_ins(page.read_text()))
    if page.name == "watching.md":
        shown.insert(0, ["launch", "recipes/llama_pretrain.yaml"])
    for words in shown:
        if words[0] == "launch" and "--stop-at" not in words:
            words += ["--stop-at=12" if "--stop-at" in shown[1 % len(shown)] else "train.steps=2"]
        shorter = {"verify": ["--steps=2"], "eval": ["--max-new-tokens=2"] * ("--generate" in words)}
        if words[0] == "export":
            shutil.rmtree(words[words.index("--output") + 1], ignore_errors=True)
        if words[0] != "doctor":  # it has a test of its own, and takes long
            assert main([*words, *shorter.get(words[0], [])]) == 0, words


@pytest.mark.parametrize("page", ["python.md", "flagai.md"])
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "recipes", "recipes")
    Path("examples.py").write_text("\n".join(blocks((GUIDES / page).read_text(), "python")))
    assert "EnvTrainer" in runpy.run_path("examples.py", run_name="__main__")
    assert page != "python.md" or capsys.readouterr().out.endswith("tensor(42)\n")


def test_the_plugin_example_stops_a_run(tmp_path):
    (tmp_path / "stop_early.py").write_text(blocks(PLUGINS.read_text(), "python")[-2].replace("2.0", "6.0"))
    (tmp_path / "norms.py").write_text(blocks(PLUGINS.read_text(), "python")[-1].replace("100", "3"))
    found = Tiny(
        tmp_path, plugins=[str(tmp_path / "stop_early.py"), str(tmp_path / "norms.py")], eval={"every": 3}
    ).fit()
    assert ["grad_norm/lm_head.weight" in record for record in found] == [False, False, True]


def test_the_callback_example_keeps_its_start_across_a_resume(tmp_path):
    (tmp_path / "drift.py").write_text(blocks((GUIDES / "callbacks.md").read_text(), "python")[0])
    tiny = Tiny(tmp_path, plugins=[str(tmp_path / "drift.py")], callbacks={"drift": {"every": 2}}, train={"steps": 4})
    tiny.fit(stop_at=2)
    drift = tiny.fit()[-1]["drift"]
    first, last = (
        one.model.embed_tokens.weight for one in (tiny.finished_model(tmp_path / "start"), tiny.plain().model)
    )
    assert drift == pytest.approx((last - first).norm().item(), abs=1e-5)


def test_a_subclass_of_grpo_trains_as_the_task_does(tmp_path):
    (tmp_path / "served.py").write_text(blocks((GUIDES / "grpo.md").read_text(), "py")[0])
    job = Grpo(tmp_path, train={"steps": 2})
    served = {"task": "served", "plugins": [str(tmp_path / "served.py")], "run_dir": str(tmp_path / "served")}
    runs = job.fit(), job.fit(tasks={"served": job.values["tasks"]["grpo"]}, **served)
    built_in, subclassed = ([(record["reward"], record["grad_norm"]) for record in run] for run in runs)
    assert built_in == subclassed and built_in[0][1] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("page", "run"), [("backends.md", "mine"), ("tasks.md", "my-loss")])
def test_a_new_package_installs_passes_the_kit_and_trains(tmp_path, page, run):
    """In an environment on top of this one, which stays as it is."""
    venv.create(tmp_path / "venv", with_pip=True)
    (own,) = tmp_path.glob("venv/lib/*/site-packages")
    (own / "under.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    script = 'trainer() { python -m trainer_core "$@"; }; pytest() { python -m pytest "$@"; }\n'
    script += blocks((GUIDES / page).read_text(), "bash")[0].rstrip() + " --stop-at=10"
    variables = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.defpath}"}
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables, check=True)
    assert records(tmp_path / "runs" / run)[-1]["step"] == 10


def test_the_walk_through_a_step_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (DOCS / "design/one-step.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not (ROOT / "trainer_core" / name).is_file()] == []
