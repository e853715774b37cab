"""Several frozen models in one task, against a plain loop on whole models."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import Job, ids_of, task_of
from tests.finetuning.test_distill import TEACHER, random_model
from tests.finetuning.test_engines import LORA, OTHER_TOUR, TOUR, starting_model
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY
from trainer_core import UserError, api
from trainer_core.model.frozen import attach

MORE = pytest.mark.exhaustive


class Anchoring(Job):
    def __init__(self, folder, **changes):
        super().__init__(folder, "sft", **changes)
        self.models = {"teacher": random_model(TEACHER, 1), "other": random_model(TINY | {"num_hidden_layers": 1}, 2)}
        for name, model in self.models.items():
            model.save_pretrained(folder / name)
            load_tokenizer("bytes").save(folder / name)
        self.keys = {
            "task": "anchored",
            "plugins": [str(Path(__file__).with_name("two_companions.py"))],
            "tasks": {"anchored": {name: str(folder / name) for name in self.models}},
        }

    def loss(self, model, reference, rows):
        terms = []
        for row in rows:
            ids, first = ids_of(row["prompt"] + row["response"]), len(row["prompt"])
            logits = [one(ids).logits[0, first - 1 : -1, :257] for one in (model, reference, *self.models.values())]
            own, before, _, theirs = (functional.cross_entropy(one, ids[0, first:], reduction="none") for one in logits)
            taught, learned = (torch.distributions.Categorical(logits=one) for one in (logits[2].detach(), logits[0]))
            kl = torch.distributions.kl_divergence(taught, learned)
            terms.append(kl + (own - before.detach()).square() + 0.1 * (own - theirs.detach()).square())
        return torch.cat(terms).mean()


@pytest.mark.parametrize(
    ("section", "tour"),
    [
        ({}, TOUR),
        pytest.param(LORA, TOUR, marks=MORE),
        pytest.param(LORA, ("bmtrain2",), marks=MORE),
        pytest.param({}, OTHER_TOUR, marks=MORE),
        pytest.param(LORA, ("fsdp+cp", "tp"), marks=MORE),
    ],
)
def test_a_task_with_teachers_and_a_reference_equals_a_plain_loop(tmp_path, section, tour):
    job = Anchoring(tmp_path, model=section, train={"steps": 4})
    for number, layout in enumerate(tour, 1):
        found = job.fit(2, stop_at=4 * number // len(tour), **job.keys, **layout_keys(layout))
    job.assert_equals_plain_loop(starting_model(job, section), found)
    assert found[0]["drift"] < 1e-9 and found[-1]["drift"] > 1e-4


def test_each_companions_weights_are_checked_when_a_run_continues(tmp_path):
    job = Anchoring(tmp_path, train={"steps": 2})
    job.fit(stop_at=1, **job.keys)
    random_model(TINY | {"num_hidden_layers": 1}, 3).save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match=r"tasks\.anchored\.other: these weights are not those of the other of"):
        job.fit(**job.keys)


def test_the_two_attributes_are_companions_side_by_side(tmp_path):
    task = task_of(Job(tmp_path, "dpo").values)
    task.teacher = api.Teacher("a/b", "tasks.dpo.teacher")
    kinds = {name: type(one) for name, one in task.companions().items()}
    assert kinds == {"reference": api.Reference, "teacher": api.Teacher}


def test_a_name_that_is_unknown_or_unusable_is_refused():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(UserError, match="has no companion called judge"), api.companion(model, "judge"):
        pass
    for name in ("a.b", "train"):
        with pytest.raises(UserError, match="cannot name a companion"):
            attach(model, name, torch.nn.Linear(1, 1))


def test_a_reference_that_is_used_after_its_block_is_refused(tmp_path):
    source = Path(__file__).with_name("two_companions.py").read_text()
    (tmp_path / "late.py").write_text(source.replace("token_losses(other, batch)", "token_losses(start, batch)"))
    job = Anchoring(tmp_path, model=LORA, train={"steps": 1})
    with pytest.raises(UserError, match="uses its reference model after the `with` block"):
        job.fit(**job.keys | {"plugins": [str(tmp_path / "late.py")]})
