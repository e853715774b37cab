"""A plugin brings a new shape of row through the public API alone, and gets what the built-in shapes have."""

import json
import re

import pytest
import torch
from torch.nn import functional

from tests.finetuning.support import END, ROWS, Job, held_out, write_rows
from tests.harness.runs import merged, records
from trainer_core import Recipe, UserError, api
from trainer_core.cli import main
from trainer_core.data.examples import store
from trainer_core.plugins.registry import Registry

RANKED = [{"prompt": row["prompt"], "best": row["chosen"], "middle": "hm", "worst": row["rejected"]} for row in ROWS]
PLUGIN = """
from trainer_core import api


class Ranked(api.RowFormat):
    fields = ("prompt", "best", "middle", "worst")
    unit = "rankings"

    def read(self, row):
        prompt = row.prompt()
        return api.Parsed([row.answer(prompt, name) for name in ("best", "middle", "worst")])


class Ranking(api.RowFormatTask):
    Format = Ranked

    def loss(self, model, batch):
        scores = -api.row_losses(model, batch).view(-1, 3)
        return api.Output(-(scores.log_softmax(1)[:, 0] + scores[:, 1:].log_softmax(1)[:, 0]).sum().float())


class Labelled(api.RowFormat):
    fields = ("text", "label", "image")

    def read(self, row):
        if row["label"] not in ("cat", "dog"):
            raise api.BadRow("`label` is neither cat nor dog.")
        return api.Parsed([row.text("text")], target=row["label"] == "dog", extra=row.text("image"))

    def show(self, examples):
        return {"caption": examples[0].extra}


class Labelling(Ranking):
    Format = Labelled


@api.hookimpl
def trainer_register_tasks():
    return {"rank": Ranking, "label": Labelling}
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "rank.py").write_text(PLUGIN)
    data = {"train": write_rows(tmp_path / "ranked.jsonl", RANKED)}
    return Job(tmp_path, "rank", plugins=[str(tmp_path / "rank.py")], data=data, train={"steps": 2, "global_batch": 4})


def opened(job, **changes):
    recipe = Recipe.load(merged(job.values, changes))
    registry = Registry(recipe.plugins)
    registry.check(recipe)
    task = registry.task(recipe)
    return task, task.datasets()


def numbers_in(rows):
    return [int(re.search(rb"#(\d+)#", bytes(row[0].sequences[0].ids[:-1].tolist()))[1]) for row in rows]


def steps_of(job, capsys, steps):
    """The numbers of the rows in each."""
    found = []
    for step in steps:
        capsys.readouterr()
        assert main(["batch", str(job.run / "recipe.yaml"), f"--step={step}", "--json"]) == 0
        found.append([int(row["text"].split("#")[1]) for row in json.loads(capsys.readouterr().out)["rows"]])
    return found


def plain_loss(model, row):
    scores = []
    for name in ("best", "middle", "worst"):
        ids, start = torch.tensor([*(row["prompt"] + row[name]).encode(), END]), len(row["prompt"])
        logits = model(ids[None]).logits[0]
        scores.append(-functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum"))
    scores = torch.stack(scores)
    return (scores.logsumexp(0) - scores[0] + scores[1:].logsumexp(0) - scores[1]).item()


def test_ranked_answers_train_and_go_on_with_unseen_rows_of_an_edited_file(job, capsys):
    job.fit()
    before, model = steps_of(job, capsys, (1, 2)), job.kind.from_pretrained(job.start)
    expected = sum(plain_loss(model, RANKED[number]) for number in before[0]) / 4
    assert records(job.run)[0]["loss"] == pytest.approx(expected, abs=1e-5)

    write_rows(job.folder / "ranked.jsonl", RANKED[::-1])
    job.fit(train={"steps": 6}, allow_change=["data.train"])
    seen = [number for step in before + steps_of(job, capsys, range(3, 7)) for number in step]
    assert sorted(seen) == [number for number, row in enumerate(RANKED) if row not in held_out(RANKED)]


def test_the_rows_are_split_blended_and_summed_up(job):
    _, datasets = opened(job)
    assert [RANKED[number] for number in numbers_in(datasets.valid)] == held_out(RANKED)
    assert datasets.summary[0] == "rankings: 24 train, 6 valid"

    renamed = [{"top" if name == "best" else name: text for name, text in row.items()} for row in RANKED[20:]]
    blend = [
        {"path": write_rows(job.folder / "a.jsonl", RANKED[:20]), "weight": 1},
        {"path": write_rows(job.folder / "b.jsonl", renamed), "weight": 3, "fields": {"best": "top"}},
    ]
    _, datasets = opened(job, data={"train": blend, "split": "100"})
    assert sum(number >= 20 for number in numbers_in(datasets.train(40, 1))) == 30


def test_the_rows_are_cached_until_the_format_is_edited(job, monkeypatch):
    task, datasets = opened(job)
    with monkeypatch.context() as patch:
        patch.delattr(store, "_encoded")
        assert opened(job)[1].fingerprint == datasets.fingerprint
    (job.folder / "rank.py").write_text(PLUGIN.replace('in ("best", "middle", "worst")', 'in ("worst", "best")'))
    row = held_out(RANKED)[0]
    task, datasets = opened(job)
    texts = [task.tokenizer.decode(one.ids[:-1].tolist()) for one in datasets.valid[0][0].sequences]
    assert texts == [row["prompt"] + row["worst"], row["prompt"] + row["best"]]


def test_a_large_file_needs_no_worker_to_import_the_plugin(job, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_ROWS", 2)
    monkeypatch.setattr(store, "_BATCHES_BEFORE_WORKERS", 1)
    monkeypatch.setattr(store, "usable_cores", lambda: 2)
    assert opened(job)[1].rows_in(1) == 24


def test_bad_rows_are_reported_and_a_target_and_an_extra_are_kept(job):
    rows = [{"text": "same", "label": ("cat", "dog")[n % 2], "image": f"{n}.png"} for n in range(4)]
    path = write_rows(job.folder / "pets.jsonl", [*rows, rows[0] | {"label": "eel"}, {"text": "a", "image": "b"}])
    data = {"train": path, "valid": path, "split": "100"}
    with pytest.raises(UserError, match=r"(?s)line 5: `label` is neither.*line 6: a row needs `label`"):
        opened(job, task="label", data=data)
    with pytest.raises(UserError, match="label has no such field"):
        opened(job, task="label", data=data | {"fields": {"best": "text"}})
    task, datasets = opened(job, task="label", data=data | {"skip_bad": True})
    assert [task.show(row)["caption"] for row in datasets.valid] == ["0.png", "1.png", "2.png", "3.png"]
    batch = task.collate(list(datasets.valid))
    assert batch["targets"].tolist() == [0, 1, 0, 1]
    assert batch["input_ids"].tolist() == [[*b"same", END]] * 4


@pytest.mark.parametrize(
    ("old", "name"), [({"makeup": "mine"}, "makeup"), ({"train": lambda count, seed, cursor=(): ()}, "cursor")]
)
def test_the_released_way_to_go_on_is_refused_with_its_upgrade_step(old, name):
    with pytest.raises(UserError, match=f"{name}.*no longer part of the plugin API.*api.Sampler"):
        api.Datasets(**{"train": lambda count, seed: range(count), "rows_in": int, "fingerprint": ""} | old)


@pytest.mark.parametrize(
    "returned", ['api.Parsed(row.text("best"))', "api.Parsed([])", 'api.Parsed(["a"], target="cat")', "None"]
)
def test_a_format_that_returns_another_shape_is_refused(job, tmp_path, returned):
    (tmp_path / "wrong.py").write_text(re.sub(r"return api.Parsed\(\[row.answer.*", f"return {returned}", PLUGIN))
    with pytest.raises(UserError, match=r"Ranked\.read returns .*; return api\.Parsed with a list"):
        opened(job, plugins=[str(tmp_path / "wrong.py")])


def test_formats_that_type_makes_are_cached_apart(job, tmp_path):
    texts = []
    for column in ("best", "middle"):
        made = f"{{'fields': Ranked.fields, 'read': lambda self, row: api.Parsed([row.text('{column}')])}}"
        (plugin := tmp_path / f"{column}.py").write_text(
            f"{PLUGIN}\nRanking.Format = type('F', (api.RowFormat,), {made})"
        )
        _, datasets = opened(job, plugins=[str(plugin)])
        texts.append(bytes(datasets.train(1, 0)[0][0].sequences[0].ids[:-1].tolist()))
    assert texts[0] != b"hm" == texts[1]


def test_a_description_that_no_checkpoint_could_hold_is_refused():
    class Mine(api.Sampler):
        description = {1, 2}

        def rows(self, count, seed, earlier):
            return range(count)

    with pytest.raises(UserError, match="`description` must be JSON"):
        api.Datasets(train=Mine(), rows_in=int, fingerprint="")
