"""`eval.generate` and benchmarks on sharded ranks: how often they gather the weights, and what they answer."""

import json

import pytest

from tests.core.test_benchmarks import _own_datasets_cache, write_tasks  # noqa: F401
from tests.finetuning.test_answers import LIVELY, answers_of, job_for
from tests.harness.layouts import layout_keys
from tests.harness.runs import records

# It counts at torch's collective, between one record and the next.
COUNTER = """
import json
import psutil, torch.distributed as dist
from trainer_core import hookimpl

calls = []

@hookimpl
def trainer_model_built():
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    for name in {"all_gather_into_tensor", "all_gather_single"} & set(dir(dist)):
        setattr(dist, name, lambda *args, real=getattr(dist, name), **kwargs: calls.append(1) or real(*args, **kwargs))
    if dist.get_rank() == SHORT_RANK:
        psutil.virtual_memory = lambda real=psutil.virtual_memory: real()._replace(available=1000)

@hookimpl
def trainer_step_finished():
    calls.clear()

@hookimpl
def trainer_eval_finished(record):
    with open(__file__ + ".jsonl", "a") as file:
        print(json.dumps([record["kind"], len(calls)]), file=file)
    calls.clear()
"""
WHOLE_MODEL = LIVELY["num_hidden_layers"] + 1
"""The collectives that gather each block, and the weights outside them."""


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gathering")
    job = job_for(folder, train={"steps": 1, "global_batch": 2, "micro_batch": 8})
    job.values["eval"]["benchmarks"] = [{"name": str(write_tasks(folder / "tasks") / "writing.yaml"), "batch_size": 4}]
    job.fit()
    assert len({one["answer"] for one in answers_of(job.run)}) > 1
    return job


@pytest.mark.parametrize("short_rank", [None, 1], ids=["enough memory", "one rank short of memory"])
def test_sharded_weights_are_gathered_once_if_they_fit_and_the_answers_are_one_ranks(one_rank, tmp_path, short_rank):
    (tmp_path / "counter.py").write_text(COUNTER.replace("SHORT_RANK", str(short_rank)))
    one_rank.fit(2, run_dir=str(tmp_path / "run"), plugins=[str(tmp_path / "counter.py")], **layout_keys("fsdp"))
    assert answers_of(tmp_path / "run") == answers_of(one_rank.run)
    assert records(tmp_path / "run", "benchmark") == records(one_rank.run, "benchmark")
    counts = dict(map(json.loads, (tmp_path / "counter.py.jsonl").read_text().splitlines()))
    if short_rank is None:
        assert counts == {"eval": 2 * WHOLE_MODEL, "benchmark": WHOLE_MODEL}  # the validation loss takes one pass
    else:
        assert min(counts.values()) > 10 * WHOLE_MODEL
