"""Each registered task with each feature. A cell equals its reference, or is refused for a reason listed here.

The registered engines take turns, so that each meets every task and every feature. `make test` runs a diagonal, which
has every task and feature, and the refusals.
"""

import re
from fnmatch import fnmatch
from functools import cache

import pytest

from tests.matrix.features import FEATURES
from tests.matrix.tasks import Cell, Refused, TinyTask
from trainer_core.plugins.registry import Registry

TASKS, ENGINES = (Registry().names(kind) for kind in ("tasks", "backends"))
# By `task/feature/engine`, what the message must say.
REFUSALS = {
    "*/exact/deepspeed": r"train\.exact: .*DeepSpeed",
}


def refusal_of(task, feature, engine):
    return next((reason for cells, reason in REFUSALS.items() if fnmatch(f"{task}/{feature}/{engine}", cells)), None)


def cells():
    diagonal = {(place % len(TASKS), place % len(FEATURES)) for place in range(max(len(TASKS), len(FEATURES)))}
    for row, task in enumerate(TASKS):
        for column, feature in enumerate(FEATURES):
            refusing = [engine for engine in ENGINES if refusal_of(task, feature, engine)]
            for engine in refusing:
                yield pytest.param(task, feature, engine)
            if able := [engine for engine in ENGINES if engine not in refusing]:
                # With the whole row number, two engines would put the same one all along the diagonal.
                engine = able[(row // 2 + column) % len(able)]
                marks = [] if (row, column) in diagonal else [pytest.mark.exhaustive]
                yield pytest.param(task, feature, engine, marks=marks)


@pytest.fixture(scope="module")
def tiny_task(tmp_path_factory):
    return cache(lambda name: TinyTask(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(("task", "feature", "engine"), list(cells()))
def test_cell(task, feature, engine, tiny_task, tmp_path, request):
    cell = Cell(tiny_task(task), engine, ENGINES[(ENGINES.index(engine) + 1) % len(ENGINES)], tmp_path, request)
    try:
        cell.on_one_plain_rank({})
    except Refused as refusal:
        pytest.fail(f"give the task {task} its rows and options in tests/matrix/tasks.py: {refusal}")
    if reason := refusal_of(task, feature, engine):
        with pytest.raises(Refused, match=re.compile(reason, re.DOTALL)):
            FEATURES[feature](cell)
        assert not (tmp_path / "run").exists(), "a refusal must come before any worker starts"
    else:
        FEATURES[feature](cell)
