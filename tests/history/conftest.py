from functools import partial

import pytest

from tests.history.commands import commands
from tests.history.support import Life


@pytest.fixture
def life_of(tmp_path, monkeypatch):
    return partial(Life, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def trainer():
    with commands() as run:
        yield run
