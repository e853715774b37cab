"""Episodes with tools and environments. A scripted sampler writes the turns, unless a test needs real sampling."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, TrainerCallback

from tests.core.test_exact import replayed
from tests.grpo import agents
from tests.grpo.support import Grpo, assert_same_run, without_times
from tests.grpo.test_trl import exported
from tests.harness.forked import Forked
from tests.harness.layouts import layout_keys
from tests.harness.runs import all_ended, merged, records, wait_until
from trainer_core import RunError, UserError
from trainer_core.cli import main

AGENTS, SCRIPTED = agents.__file__, str(Path(__file__).with_name("scripted.py"))
ADDING = {"tools": [f"{AGENTS}:add", f"{AGENTS}:echo"], "rewards": f"{AGENTS}:last_words"}


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def scripted(folder, scripts, options, **changes):
    """Each row has a list of episodes, each of which is a list of turns."""
    rows = [
        {"prompt": [{"role": "user", "content": f"Task {number}."}], "number": number, "script": json.dumps(script)}
        for number, script in enumerate(scripts)
    ]
    keys = {"plugins": [SCRIPTED], "model": {"chat_template": "plain"}, "data": {"split": "100", "seq_len": 1500}}
    job = Grpo(folder, rows=rows, **merged(keys | {"train": {"steps": 1, "global_batch": len(rows)}}, changes))
    own = {"group": max(2, *map(len, scripts)), "max_new_tokens": 200} | options
    job.values |= {"task": "scripted", "tasks": {"scripted": own}}
    return job


def results_of(answer):
    return [one["content"] for one in answer["messages"] if one["role"] != "assistant"]


def trls_gradients(job, script_of, **arguments):
    """TRL's own tool loop, on the same turns."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, gradients = AutoTokenizer.from_pretrained(job.run / "model"), {}
    tokenizer.pad_token = tokenizer.eos_token
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": tokenizer.eos_token, "content": "text"}}
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "### Assistant\n",
        "fields": fields,
    }

    class Given(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            texts = [script_of(tokenizer.decode(ids), place) for place, ids in enumerate(prompt_ids)]
            return [[*text.encode(), tokenizer.eos_token_id] for text in texts], None, None

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

    settings = {"per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 1000, "max_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "logging_steps": 1, "save_strategy": "no"}
    config = GRPOConfig(str(job.folder / "trl"), **settings, max_grad_norm=0.0, loss_type=arguments.pop("loss"))
    rows = Dataset.from_list([json.loads(line) for line in (job.folder / "prompts.jsonl").read_text().splitlines()])
    trainer = Given(
        job.model(), args=config, train_dataset=rows, processing_class=tokenizer, callbacks=[Keep()], **arguments
    )
    trainer.train()
    return trainer.state.log_history[0], gradients


@pytest.mark.parametrize("loss", ["dapo", pytest.param("grpo", marks=pytest.mark.exhaustive)])
def test_the_loss_and_gradient_are_trls(tmp_path, monkeypatch, loss):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    scripts = [
        [["nothing"], [call("add", a=1, b=2), "three"], [call("increase", by=4), call("increase", by=1), "it is 5"]],
        [
            [call("echo", text="é", times=3), "ok"],
            [call("add", a=1) + call("gone"), "no"],
            [call("increase", by=2), "2"],
        ],
    ]

    def script_of(text, place):
        episodes = scripts[int(text.partition("Task ")[2][0])]
        turns = text.split("### Assistant\n")[1:-1]
        return (
            next(one for one in episodes if turns[0].startswith(one[0]))[len(turns)]
            if turns
            else episodes[place % 3][0]
        )

    monkeypatch.setattr("random.randrange", lambda _: 7)
    (own := tmp_path / "own.py").write_text(Path(AGENTS).read_text().replace("random.randrange(1000)", "7"))
    options = ADDING | {"environment": f"{own}:Counter", "loss": loss}
    options["rewards"] = [f"{AGENTS}:last_words", f"{own}:from_environments"]
    job = scripted(tmp_path, scripts, options, optimizer={"name": "sgd", "lr": 0.1, "clip_norm": None})
    [ours], before, after = job.fit(), load_file(job.start / "model.safetensors"), exported(job, 1)
    arguments = {"tools": [agents.add, agents.echo], "environment_factory": agents.Counter, "loss": loss}
    rewards = [agents.last_words, agents.from_environments]
    theirs, gradients = trls_gradients(job, script_of, reward_funcs=rewards, **arguments)
    names = {"loss": "loss", "reward": "reward", "reward/Counter": "rewards/Counter/mean"}
    for name, theirs_name in (names | {"tool_calls": "tools/call_frequency"}).items():
        assert ours[name] == pytest.approx(theirs[theirs_name], abs=1e-5), name
    assert (ours["answer_length"], ours["tool_failures"]) == pytest.approx((theirs["completions/mean_length"], 2 / 6))
    assert max(one.abs().max() for one in gradients.values()) > 1e-3
    for name, gradient in gradients.items():
        torch.testing.assert_close((before[name] - after[name]) / 0.1, gradient, atol=1e-6, rtol=0)


def test_what_goes_wrong_in_a_call_goes_back_to_the_model(tmp_path, capsys):
    marker = tmp_path / "evaluated"
    turns = {
        "<call>{oops</call>": "cannot be read",
        "<call>[1]</call>": "has no name",
        '<call>{"name": "add", "arguments": 3}</call>': "not given by name",
        f"<call>{'[' * 5000}</call>"[:150]: "cannot be read",
        call("reset"): "Tool reset not found",
        call("add", a=1): "missing 1 required",
        call("echo", text=f"__import__('pathlib').Path({str(marker)!r}).touch()"[:90]): "__import__",
        call("echo", text="ab", times=10**6): "abab\n[1999900 more characters are left out]",
        call("echo", text="\ud800"): "?",
        call("misbehave", how="raise"): "{'error': \"'raise'\"}",
        call("misbehave", how="slow"): "did not return within 1 s",
        call("misbehave", how="stubborn"): "did not return within 1 s",
        call("misbehave", how="exit"): "ended its process, with the status 3",
        call("misbehave", how="signal"): "still here",
    }
    options = ADDING | {
        "tools": [*ADDING["tools"], f"{AGENTS}:misbehave"],
        "tool_timeout": "1s",
        "max_result_length": 100,
    }
    job = scripted(tmp_path, [[[turn, call("add", a=2, b=3), "!" * len(turn)] for turn in turns]], options)
    [record] = job.fit()
    for answer, expected in zip(job.answers(), turns.values(), strict=True):
        assert expected in results_of(answer)[0] and results_of(answer)[1] == "5" and answer["stopped"]
    assert (record["turns"], record["tool_failures"], marker.exists()) == (3, 10 / 14, False)
    printed = capsys.readouterr()
    assert "failed calls 36%" in printed.out and printed.err.count("note: the tool") == 1
    assert re.search(r"the tool misbehave raised KeyError\('raise'\) at \S*agents.py, line \d+", printed.err)


def test_calls_run_side_by_side_and_limits_end_an_episode(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    meeting, adding = call("meet", count=4), call("add", a=1, b=1)
    script = [
        [meeting],
        [meeting, adding, adding],
        [meeting, adding + "..."],
        [meeting, call("echo", text="x", times=999)],
    ]
    job = scripted(tmp_path, [script], ADDING | {"tools": [*ADDING["tools"], f"{AGENTS}:meet"], "max_turns": 3})
    [record] = job.fit()
    assert [(results_of(one), one["stopped"], one["unfinished"]) for one in job.answers()] == [
        (["4"], True, False),
        (["4", "2"], True, True),
        (["4"], False, False),
        (["4"], True, True),
    ]
    assert (record["cut_off"], record["unfinished"], record["tool_calls"]) == (0.25, 0.5, 7 / 4)


def test_an_environment_keeps_its_state_unless_its_process_is_lost(tmp_path):
    def after(how):
        return [call("increase", by=3), call("misbehave", how=how), call("increase", by=1)]

    options = {"environment": f"{AGENTS}:Counter", "tools": f"{AGENTS}:misbehave", "tool_timeout": "1s"}
    job = scripted(tmp_path, [[after("raise"), after("slow"), after("exit")]], options, train={"steps": 2})
    job.fit()
    assert [one["reward"] for one in job.answers()] == [4, 4, 0] * 2
    assert [len({one["prompt"] for one in job.answers()[at : at + 3]}) for at in (0, 3)] == [1, 1]
    assert job.answers()[0]["prompt"] != job.answers()[3]["prompt"]


def test_an_environment_replies_and_the_report_shows_the_whole_episode(tmp_path):
    job = scripted(tmp_path, [[["stop"], ["a", "<b>" * 60, "stop"]]], {"environment": f"{AGENTS}:Game"})
    [record] = job.fit()
    assert (record["reward/Game"], record["turns"], record["label_tokens"]) == (2, 2, 5 + 2 + 181 + 5)
    assert job.answers()[1]["answer"].startswith("[assistant] a\n[user] You said 1.\n[assistant] <b>")
    assert main(["report", str(job.run), "--output", str(tmp_path / "page.html")]) == 0
    assert "You said 180." in (page := (tmp_path / "page.html").read_text()) and "<b><b>" not in page


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"tools": f"{AGENTS}:undocumented"}, {}, "the tool undocumented cannot be described.*docstring"),
        ({"tools": f"{AGENTS}:ad"}, {}, "has no function ad; did you mean add"),
        ({"tools": [f"{AGENTS}:add"] * 2}, {}, "two tools are called add"),
        ({"environment": f"{AGENTS}:Unrewarding", "rewards": []}, {}, "has no `get_reward`"),
        ({"environment": f"{AGENTS}:Path"}, {}, "has no method `reset`"),
        ({"environment": f"{AGENTS}:Narrow"}, {}, "`reset` cannot be called.*add \\*\\*kwargs"),
        ({"rewards": []}, {}, "rewards: is required"),
        ({"tools": [], "max_turns": 2}, {}, "max_turns: applies only with `tools`"),
        ({"tool_timeout": "1m"}, {}, "tool_timeout: is over a third"),
        ({"response_template": AGENTS}, {}, "response_template: cannot read .* as JSON"),
        ({}, {"eval": {"generate": {"max_new_tokens": 2}}, "data": {"split": "50,50"}}, "call no tools"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, changes, message):
    with pytest.raises(UserError, match=message):
        scripted(tmp_path, [[["a"]]] * 2, ADDING | options, **changes).fit()


def test_a_failing_reset_names_the_row(tmp_path):
    job = scripted(tmp_path, [[["a"]]], ADDING | {"environment": f"{AGENTS}:Unrewarding"})
    with pytest.raises(
        RunError, match=r"row 0 in step 1 \(.*line 1\), `reset` of .* raised KeyError\(0\) at .*agents.py"
    ):
        job.fit()


def calling(folder, rewards, **changes):
    """An exact run whose episodes have from one to five turns."""
    keys = {"plugins": [SCRIPTED], "model": {"chat_template": "plain"}, "data": {"seq_len": 700}, "log": {"every": 1}}
    job = Grpo(folder, **merged(keys, changes), train={"exact": True, "steps": 3})
    options = {"tools": f"{AGENTS}:noise", "rewards": f"{AGENTS}:{rewards}", "max_turns": 5, "max_new_tokens": 20}
    job.values |= {"task": "calling", "tasks": {"calling": options | {"group": 3, "answers_at_once": 3}}}
    return job


def test_a_replay_has_the_bits_on_other_ranks_and_calls_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CALLS", str(calls := tmp_path / "calls"))
    job = calling(tmp_path, "unrepeatable")
    assert job.fit()[0]["tool_calls"] > 0.5  # the later steps' weights depend on what the tool drew
    calls.unlink()
    status, found = replayed(capsys, job.run, 3, "--env", "bmtrain", "--nproc", "2")
    assert (status, found["exact"], found["matches"], found["compared"]) == (0, True, True, [1, 2, 3])
    assert main(["replay", str(job.run), "--step", "1", "tasks.calling.temperature=2"]) == 1
    assert "the model wrote something else at row" in capsys.readouterr().err
    (job.run / "journal/step-00000002-train.json.gz").unlink()
    assert main(["replay", str(job.run), "--step", "2"]) == 1
    assert "no file for step 2" in capsys.readouterr().err and not calls.exists()


def test_a_killed_and_moved_run_has_the_untouched_runs_bits(tmp_path, monkeypatch):
    job = calling(tmp_path, "last_words", checkpoint={"every": 1})
    expected = job.fit(run_dir=str(tmp_path / "untouched"))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="SIGKILL"):
        patch.setenv("KILL_AT", "3")
        job.fit(2, **layout_keys("fsdp"))
    # One of the four ranks has no episode, and every token gathers the weights.
    moved = job.fit(4, tasks={"calling": {"gather": False}}, **layout_keys("bmtrain3"))
    assert without_times(moved) == without_times(expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["tp", "cp", "deepspeed3"])
def test_other_layouts_play_the_same_episodes(tmp_path, layout):
    job = calling(tmp_path, "last_words")
    expected = job.fit(run_dir=str(tmp_path / "alone"), train={"exact": False})
    assert_same_run(job.fit(2, train={"exact": False}, **layout_keys(layout)), expected)


def test_a_signal_to_the_whole_job_fails_no_call_and_a_kill_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(started := tmp_path / "started"))
    job = scripted(tmp_path, [[[call("nap")], ["no"]]], ADDING | {"tools": f"{AGENTS}:nap"}, train={"steps": 9})
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(job.values))

    def napping():
        started.unlink(missing_ok=True)
        launch = Forked(["launch", str(file)], tmp_path / "started.log")
        wait_until(started.exists, "the tool's program")
        return launch, psutil.Process(launch.pid).children(recursive=True)

    (tmp_path / "started.log").touch()
    launch, family = napping()
    for process in (launch, *family):
        process.terminate()
    assert launch.wait(60) == 128 + signal.SIGTERM
    assert [(one["tool_calls"], one["tool_failures"]) for one in records(job.run)] == [(0.5, 0)]
    launch, family = napping()
    launch.kill()
    wait_until(lambda: all_ended(family), "the tool's processes to end", seconds=10)


def test_verify_and_plan_take_the_sampled_rows(tmp_path, capsys):
    job = calling(tmp_path, "last_words")
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(merged(job.values, {"train": {"exact": False}})))
    assert main(["verify", str(file), "--steps=2", "--env=bmtrain"]) == 0
    assert main(["plan", str(file)]) == 0
    assert re.search("(?s)agrees.*as written.* micro_batch 5", capsys.readouterr().out)
