"""Tasks that anyone could have written, and the kit that tests them."""

from pathlib import Path

import pytest

from tests.finetuning.support import Job
from tests.harness.runs import ROOT
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance import TaskConformance

OWN = """
from trainer_core import api

class Own(api.ExampleTask):
{}

@api.hookimpl
def trainer_register_tasks():
    return {{"own": Own}}
"""


@pytest.mark.parametrize(("task", "kind"), [("sft", "SupervisedFineTuning"), ("dpo", "DirectPreference")])
def test_a_copy_of_a_built_in_task_outside_the_project_gives_the_same_bits(tmp_path, monkeypatch, task, kind):
    (package := tmp_path / f"outside_{task}").mkdir()
    (package / "copied.py").write_text((ROOT / "trainer_core" / "tasks" / f"{task}.py").read_text())
    hook = f"@hookimpl\ndef trainer_register_tasks():\n    return {{'copy': '{package.name}.copied:{kind}'}}\n"
    (package / "__init__.py").write_text(f"from trainer_core import hookimpl\n{hook}")
    monkeypatch.syspath_prepend(tmp_path)
    job = Job(tmp_path, task)
    runs = job.fit(), job.fit(task="copy", plugins=[package.name], run_dir=str(tmp_path / "copy"))
    built_in, copied = ([(record["loss"], record["grad_norm"]) for record in run] for run in runs)
    assert built_in == copied
    assert len(set(copied)) == 8


def test_a_new_task_passes_its_own_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "task", "my-loss"]) == 0
    assert main(["new", "task", "sft"]) == 2
    with (recipe := Path("my-loss/recipe.yaml")).open("a") as file:  # in place of installing it
        file.write(f"plugins: [{tmp_path}/my-loss/envtrainer_my_loss.py]\n")
    kit = type("Kit", (TaskConformance,), {"recipe": recipe})()
    kit.test_the_loss_is_a_sum(tmp_path / "a")
    kit.test_any_micro_batch_and_ranks_give_the_same_run(tmp_path / "b", 2, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["sft", "dpo", "reward"])
def test_the_built_in_tasks_pass_the_kit(tmp_path, task):
    kit = type("Kit", (TaskConformance,), {"recipe": Job(tmp_path, task).values})()
    kit.test_the_loss_is_a_sum(tmp_path / "a")
    kit.test_any_micro_batch_and_ranks_give_the_same_run(tmp_path / "b", 3, 1)


def own_job(folder, body):
    (folder / "own.py").write_text(OWN.format(body))
    return Job(folder, "own", plugins=[str(folder / "own.py")])


def test_the_kit_fails_a_mean(tmp_path):
    body = "    def loss(self, model, batch):\n        return api.Output(api.row_losses(model, batch).mean().float())"
    kit = type("Kit", (TaskConformance,), {"recipe": own_job(tmp_path, body).values})()
    with pytest.raises(AssertionError, match="Broken promise: `loss` is a sum"):
        kit.test_the_loss_is_a_sum(tmp_path / "a")
    with pytest.raises(AssertionError, match="Broken promise: micro-batches of 1"):
        kit.test_any_micro_batch_and_ranks_give_the_same_run(tmp_path / "b", 1, 1)


def test_labels_that_change_after_their_places_were_found_are_refused(tmp_path):
    body = """
    def collate(self, rows):
        batch = super().collate(rows)
        batch["labels"][:, :12] = api.NO_LABEL
        return batch

    def loss(self, model, batch):
        return api.Output(api.next_token_loss(model, batch))"""
    with pytest.raises(UserError, match=r"return api\.with_places"):
        own_job(tmp_path, body).fit()


@pytest.mark.parametrize("train", ["lambda count, seed: [found.train(count, seed)[0]]", "Few()"])
def test_too_few_training_rows_are_refused(tmp_path, train):
    body = f"""
    def loss(self, model, batch):
        return api.Output(api.next_token_loss(model, batch))

    def datasets(self):
        import dataclasses

        class Few(api.Sampler):
            def rows(self, count, seed, earlier):
                return [found.train(count, seed)[0]]

        found = super().datasets()
        return dataclasses.replace(found, train={train})
"""
    with pytest.raises(UserError, match=r"asked for \d+ rows and gave 1; return at least"):
        own_job(tmp_path, body).fit()
