"""After a change a run goes on with what it has seen least. Each token of the corpora is unique."""

import json
import re
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from indexed_data.idx_format import write_index
from tests.finetuning.support import ROWS, Job, task_of, write_rows
from tests.harness.runs import TINY, Tiny, merged
from trainer_core.api import Earlier, Sampler
from trainer_core.cli import main
from trainer_core.data.batches import share_of
from trainer_core.plugins.progress import Progress
from trainer_core.run.epochs import totals_of
from trainer_core.run.history import History, Period
from trainer_core.run.plan import Plan, make_plan, training_rows

SIZES = {"web": 2400, "code": 1600}
FIRST = {"web": 0, "code": 2400}
LENGTH = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("corpora"), np.random.RandomState(0)
    for name, size in SIZES.items():
        lengths = np.diff([0, *sorted(random.randint(0, size, size // 12)), size])
        np.arange(FIRST[name], FIRST[name] + size, dtype="<u2").tofile(folder / f"{name}.bin")
        with (folder / f"{name}.idx").open("wb") as file:
            write_index(file, [lengths], np.dtype("<u2"))
        rows = [{"prompt": f"#{FIRST[name] + n}#", "response": "a" * random.randint(1, 20)} for n in range(size // 20)]
        write_rows(folder / f"{name}.jsonl", rows)
    return folder


class Run:
    """Launches without a model: each plans as a launch does, and reads every rank's rows up to a stop."""

    def __init__(self, folder, task="pretrain"):
        self.folder, self.kind, self.plan, self.done, self.rows = folder, task, Plan(), Progress(), []
        self.earlier, self.periods = Earlier(), []

    def go(self, weights=(1, 0), share=1.0, ranks=1, batch=4, seq_len=None, seed=1, change=lambda data: data, **length):
        ending = "" if self.kind == "pretrain" else ".jsonl"
        blend = [{"path": f"{self.folder / name}{ending}", "weight": w} for name, w in zip(SIZES, weights, strict=True)]
        model = {"config": TINY | {"vocab_size": 4000, "max_position_embeddings": 8192}, "tokenizer": "bytes"}
        data = {"train": blend, "seq_len": seq_len or (64 if ending else LENGTH)}
        if ending:
            data["too_long"] = "truncate"
        train = {"global_batch": batch, **length}
        task = task_of({"task": self.kind, "seed": seed, "model": model, "data": data, "train": train})
        task.earlier = self.earlier
        self.datasets = change(task.datasets())
        sources = list(map(asdict, self.datasets.sources))
        self.periods.append(Period(after=self.done.step, cause="change", recipe={}, phase=0, data="", sources=sources))
        plan = make_plan(task.recipe, self.datasets, self.plan, self.done)
        self.plan = plan = Plan.from_json(json.loads(json.dumps(asdict(plan))))
        row, stop = training_rows(plan, self.datasets), self.done.step + int((plan.steps - self.done.step) * share)
        for step in range(self.done.step + 1, stop + 1):
            numbers = [
                n for rank in range(ranks) for part in share_of(plan.rows_of(step), rank, ranks, 2) for n in part
            ]
            for ids in (task.show(row(number))["input_ids"] for number in numbers):
                found = re.findall(rb"#(\d+)#", bytes(token % 256 for token in ids)) if ending else ids[:-1]
                self.rows.append(list(map(int, found)))
            self.done = Progress(step, plan.rows_of(step).stop)
        return self

    def seen(self, name="web"):
        counts, size = (
            Counter(token for row in self.rows for token in row),
            SIZES[name] // (1 if self.kind == "pretrain" else 20),
        )
        return np.array([counts[FIRST[name] + token] for token in range(size)])

    def summary(self):
        last = self.plan.segments[-1]
        return "\n".join(self.datasets.sampler.summary(last.count, last.seed, self.plan.before(last)))


@pytest.mark.parametrize("task", ["pretrain", "sft"])
@pytest.mark.parametrize("weights", [(1, 0), (3, 2)])
def test_a_run_made_longer_takes_the_rows_of_one_that_was_that_long(folder, task, weights):
    changed = Run(folder, task).go(weights, 0.5, steps=6).go(weights, steps=12)
    assert changed.rows == Run(folder, task).go(weights, steps=12).rows


@pytest.mark.parametrize("task", ["pretrain", "sft"])
@pytest.mark.parametrize("change", [{"weights": (51, 49)}, {"seed": 2}, {"seq_len": 24}, {"weights": (1, 0)}])
def test_nothing_is_seen_twice_after_a_change(folder, task, change):
    run = Run(folder, task).go((50, 50), 0.5, epochs=0.7).go(**{"weights": (50, 50), "epochs": 0.7} | change)
    assert (run.seen("web").max(), run.seen("code").max()) == (1, 1)
    assert run.seen("web").mean() > 0.45


CHANGES = st.fixed_dictionaries(
    {
        "weights": st.sampled_from([(1, 1), (51, 49), (3, 2), (4, 1), (1, 3)]),
        "batch": st.integers(1, 9),
        "ranks": st.integers(1, 4),
        "share": st.floats(0.05, 1),
        "more": st.sampled_from([0.05, 0.15, 0.3, 0.6, 1.3, 2.9]),
    }
)


@pytest.mark.parametrize("task", ["pretrain", "sft"])
@settings(max_examples=40, deadline=None, derandomize=True, phases=[Phase.generate])
@given(changes=st.lists(CHANGES, min_size=2, max_size=4))
def test_random_changes_keep_the_corpora_evenly_seen(folder, task, changes):
    run, most_asked = Run(folder, task), 0
    for change in changes:
        keys = {key: value for key, value in change.items() if key != "more"} | (
            {"share": 1} if change is changes[-1] else {}
        )
        before = {name: run.seen(name) for name in SIZES}
        run.go(**keys, epochs=(run.plan.epoch_at(run.done.rows) if run.done.rows else 0) + change["more"])
        most_asked = max(most_asked, run.plan.epoch_at(run.plan.rows) * 2)  # no corpus has more than twice its share
    for name in SIZES:
        seen = run.seen(name)
        if task == "sft":
            assert seen.max() - seen.min() <= 1
            continue
        if most_asked <= 1:
            assert seen.max() <= 1
        # Megatron's mapping shuffles epochs together, and what it had read before the last change cannot be undone.
        best = before[name].copy()
        for _ in range(seen.sum() - best.sum()):
            best[best.argmin()] += 1
        assert seen.var() <= max(best.var(), unchanged_variance(seen.mean())) + 0.03
    rows = run.plan.epoch_at(run.done.rows)
    if task == "pretrain":
        assert rows == pytest.approx(sum(run.seen(name).sum() for name in SIZES) / sum(SIZES.values()), rel=1e-3)
    else:
        assert rows == pytest.approx(len(run.rows) / run.datasets.rows_in(1), rel=1e-3)
    for total in totals_of(History(tuple(run.periods)), run.plan)[0]:
        seen = run.seen(total.name.removesuffix(".jsonl"))
        if task == "pretrain":  # each change may deal a corpus one row more or fewer than its share
            assert total.epochs == pytest.approx(seen.mean(), abs=len(changes) * LENGTH / len(seen))
        else:
            assert seen.min() - 0.1 <= total.epochs <= seen.max() + 0.1


def unchanged_variance(epochs):
    """Of the times that a token is read, by Megatron's rule: a last epoch used under 80% is shuffled apart."""
    part, laid_out = epochs % 1, int(epochs) + 1
    return part * (1 - part) if part < 0.79 else epochs * (1 - epochs / laid_out)


def test_a_shortened_run_does_not_read_epochs_that_were_shuffled_together(folder):
    seen = Run(folder).go(share=0.02, epochs=2.9).go(epochs=0.9).seen()
    assert (seen > 1).mean() < 0.005


def test_after_a_change_of_length_untouched_documents_come_first_and_are_counted(folder):
    run = Run(folder).go(share=0.5, epochs=0.8)
    lengths = np.fromfile(folder / "web.idx", "<i4", 201, offset=34)
    documents = np.split(np.arange(2400), np.cumsum(lengths)[:-1])
    seen, first = run.seen(), len(run.rows)
    untouched = {int(token) for document in documents if not seen[document].any() for token in document}
    run.go(seq_len=20, epochs=1)
    assert f"they hold {len(untouched):,} tokens" in run.summary()
    assert {token for row in run.rows[first : first + (len(untouched) - 1) // 20] for token in row} <= untouched
    assert run.seen().max() == 1


def test_tokens_are_counted_at_the_length_that_each_row_had(folder):
    run = Run(folder).go(share=0, batch=8, seq_len=2048, tokens=16_384_000)
    run.done = Progress(1000, 8000)
    for _ in range(2):  # and a later launch counts alike
        run.go(share=0, batch=8, seq_len=1024, tokens=81_920_000)
        assert 8000 * 2048 + (run.plan.rows - 8000) * 1024 == 81_920_000
        run.done = Progress(1100, 8800)


def test_a_plain_train_function_goes_on_after_the_rows_that_the_run_has_taken(folder):
    def plain(datasets, fingerprint="first"):
        def train(count, seed):
            return [{"input_ids": np.array([100 * seed + number, 0])} for number in range(count)]

        return replace(datasets, train=train, fingerprint=fingerprint)

    run = Run(folder).go(share=0.5, steps=4, change=plain).go(steps=3, batch=2, change=plain)
    run.go(steps=4, change=lambda datasets: plain(datasets, "other")).go(steps=5, change=plain)
    assert [number for (number,) in run.rows] == [*range(100, 110), *range(100, 104), *range(110, 114)]


def test_a_sampler_is_given_the_earlier_segments_with_their_descriptions(folder):
    class Own(Sampler):
        def __init__(self, name):
            self.description = {"name": name}

        def rows(self, count, seed, earlier):
            given.append([(segment.description["name"], segment.rows) for segment in earlier])
            return [{"input_ids": np.zeros(2, int)}] * count

    given, run = [], Run(folder)
    run.go(share=0.5, steps=4, change=lambda datasets: replace(datasets, train=Own("a"), fingerprint="a"))
    run.go(steps=4, change=lambda datasets: replace(datasets, train=Own("b"), fingerprint="b"))
    assert given == [[], [("a", 8)]]


def test_real_launches_on_other_ranks_and_a_branch_see_no_example_twice(tmp_path, capsys):
    job = Job(tmp_path, "sft", data={"split": "100", "pack": False}, train={"steps": 2, "global_batch": 5})
    job.fit()
    job.fit(nproc=2, train={"steps": 4, "global_batch": 3}, allow_change=["train.global_batch"])
    job.fit(start_from=job.run, run_dir=str(tmp_path / "branch"), train={"steps": 6, "global_batch": 7})
    capsys.readouterr()
    for step in range(1, 7):
        assert main(["batch", str(tmp_path / "branch" / "recipe.yaml"), "--step", str(step)]) == 0
    assert sorted(map(int, re.findall(r"#(\d+)#", capsys.readouterr().out))) == list(range(len(ROWS)))


def test_own_rows_go_on_through_their_epoch(tmp_path):
    import torch

    from trainer_core import EnvTrainer

    met, values = [], {key: value for key, value in Tiny(tmp_path).values.items() if key in ("run_dir", "device")}

    def loss(model, batch):
        met.extend(batch[:, 0].tolist() if torch.is_grad_enabled() and model.training else [])
        return model(batch).square().mean()

    for steps in (2, 5):
        recipe = merged(values, {"train": {"steps": steps, "global_batch": 4}})
        trainer = EnvTrainer(
            recipe, model=torch.nn.Linear(1, 1), train_data=list(torch.arange(20.0)[:, None]), loss=loss
        )
        met.clear() if steps == 2 else None
        before = len(met)
        trainer.fit()
        del met[before : len(met) - 4 * (steps - 2 * (steps > 2))]
    assert sorted(met) == list(range(20))
