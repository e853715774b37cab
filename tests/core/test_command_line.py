"""Every command's help, and flags and overrides that are given twice."""

import argparse
from importlib import import_module

import pytest

from trainer_core.cli import COMMANDS, _parse, main
from trainer_core.flagai import EnvArgs


def declared(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"trainer_core.cli.{command}").add_arguments(parser)
    return parser._actions


def two_values(action):
    if action.choices:
        return [str(choice) for choice in action.choices][:2]
    return ["0/2", "1/2"] if action.metavar == "I/N" else ["1", "2"]


def required_words(command, but):
    for action in declared(command):
        if action.required and action.dest != but.dest and action.nargs != "*":
            yield from (*action.option_strings[:1], two_values(action)[0])


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_names_every_flag(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"] if command else ["--help"])
    text = capsys.readouterr().out
    shown = [action for action in declared(command) if action.help != argparse.SUPPRESS] if command else []
    assert all(flag in text for action in shown for flag in action.option_strings)
    assert command or all(name in text for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_repeated_flag_adds_up_or_is_refused(command, capsys):
    for action in declared(command):
        if not action.option_strings or action.nargs == 0 or len(two_values(action)) < 2:
            continue
        flag, (first, second) = action.option_strings[0], two_values(action)
        words = [command, *required_words(command, action), flag, first, flag]
        _parse([*words, first])  # the same value again loses nothing
        if isinstance(action, argparse._AppendAction):
            assert list(map(str, getattr(_parse([*words, second]), action.dest))) == [first, second]
            continue
        with pytest.raises(SystemExit, match="2"):
            _parse([*words, second])
        assert f"argument {flag}: takes one value" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_switches_that_undo_each_other_are_refused(command):
    actions = [action for action in declared(command) if action.option_strings and action.nargs == 0]
    for action in actions:
        flags = [flag for other in actions if other.dest == action.dest for flag in other.option_strings]
        if len(flags) > 1:
            with pytest.raises(SystemExit, match="2"):
                _parse([command, *required_words(command, action), *flags])
            alone = [_parse([command, *required_words(command, action), flag, flag]) for flag in flags]
            assert len({getattr(found, action.dest) for found in alone}) == len(flags)


@pytest.mark.parametrize("command", ["launch", "sweep", "plan", "batch --step=1", "replay --step=1", "eval", "verify"])
def test_an_override_that_a_later_one_would_undo_is_refused(command, capsys):
    cases = {
        "data.train=a data.train=b": "data.train: is given twice",
        "model.lora.rank=8 model.lora={}": "model.lora.rank: would be lost",
    }
    if command.split()[0] not in ("batch", "verify"):
        cases["env=bmtrain --env=deepspeed"] = "env: is given twice"
    for words, message in cases.items():
        assert main([*command.split(), "absent.yaml", *words.split()]) == 2
        assert message in capsys.readouterr().err


def test_an_override_may_repeat_or_refine_an_earlier_one(capsys):
    assert main(["launch", "absent.yaml", "model.lora={}", "model.lora.rank=8", "seed=1", "seed=1"]) == 2
    assert "absent.yaml" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--nproc=4", "--nnodes=1", "--node-rank=0"])
def test_a_flag_that_the_hostfile_would_replace_is_refused(flag, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENVTRAINER_SSH", "true")
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 slots=2\n")
    (recipe := tmp_path / "r.yaml").write_text("{task: sft, model: {path: m}, data: {train: d}, train: {steps: 1}}")
    assert main(["launch", str(recipe), f"--hostfile={hosts}", flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    ["--lr=1 --lr=2", "--fp16 --fp16=False", "--lora_target_modules=[a] --lora_target_modules=[b]", "--n=1 --n=2"],
)
def test_a_flagai_script_refuses_a_repeated_flag(words, capsys):
    arguments = EnvArgs()
    arguments.add_arg("n", type=int)
    with pytest.raises(SystemExit, match="2"):
        arguments.parse_args(words.split())
    assert "takes one value" in capsys.readouterr().err
    assert arguments.parse_args(["--lr=3", "--not_call_launch=False", "--not_call_launch"]).not_call_launch
