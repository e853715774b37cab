import argparse

import pytest

from trainer_core.cli import index as index_command
from trainer_core.cli import merge as merge_command


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVTRAINER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def call(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert command.run(parser.parse_args([str(argument) for argument in arguments])) == 0


@pytest.fixture
def index(tmp_path):
    """Run `trainer index` in this process, so that refusals arrive as exceptions, and return the prefix."""

    def run(*arguments, output="out", tokenizer="bytes"):
        call(index_command, *arguments, "--output", tmp_path / output, "--tokenizer", tokenizer)
        return tmp_path / output

    return run


@pytest.fixture
def merge(tmp_path):
    def run(*prefixes, output="merged"):
        call(merge_command, *prefixes, "--output", tmp_path / output)
        return tmp_path / output

    return run
