"""The `math` reward, on cases worked out by hand and on public sets."""

import json
import os
import signal
import threading

import pytest

from tests.grpo.support import Grpo, always_writing
from tests.grpo.test_rewards import reward_processes, scored
from tests.harness.runs import records, shared_file
from trainer_core import UserError, api
from trainer_core.cli import main
from trainer_core.tasks.grpo import maths

pytest.importorskip("math_verify")

# The expected text, answers that are right, and answers that are wrong.
CASES = [
    (
        r"2\sqrt{3} \text{ square units}",
        [r"\boxed{2\sqrt{3}}", r"2\sqrt{3} \text{ square units}", r"The area is $\sqrt{12}$.", "2√3 square units"],
        [r"\boxed{2}", r"\boxed{3}", r"\boxed{2 \text{ square units}}"],
    ),
    (r"2\sqrt{3} square units", [r"\boxed{2\sqrt3\,\mathrm{cm}^2}"], ["2"]),
    (r"\frac{1}{2} \mbox{ of the cake}", [r"So \boxed{0.5}.", "It is $2/4$"], [r"\boxed{2}", "1", ""]),
    (r"12\pi \text{ cm}^3", [r"\boxed{12\pi}", "12π"], ["12"]),
    ("2", [r"\boxed{2 \text{ m}}", "**2**"], [r"The area comes to 2\sqrt{3}", r"The answer is 2\pi.", r"\boxed{2t}"]),
    ("listen", [r"\boxed{Listen}", "The word is listen."], [r"\boxed{silent}"]),
    ("2024-01-05", [r"\boxed{2024-01-05}", r"\boxed{\text{2024-01-05}}"], [r"\boxed{2018}"]),
    ("12:05", [r"\boxed{12:05}"], [r"\boxed{24:10}"]),
    ("7", ["It is not 5 but 7."], ["The answer is not 7.", "It can't be 7"]),
    ("\u00bd", [r"\boxed{0.5}"], ["1", "2"]),
    ("1 1/2", [r"\boxed{1.5}", "1\u00bd"], [r"\boxed{0.5}", "5.5"]),
    ("2t", [r"\boxed{t \cdot 2}"], ["2"]),
    ("2x + abc", [r"\boxed{abc + 2x}"], ["2"]),
    (r"\frac{abc}{2}", [r"\boxed{abc/2}"], ["2"]),
    ("It takes 18 days for all of them to come back.", ["18"], ["1"]),
    ("3ab", [r"\boxed{3ba}"], ["3"]),
    (r"\$18", ["18", r"\boxed{\$18.00}", r"She makes \$18 a day.", "$18", "#### 18 dollars"], [r"\boxed{\$19}"]),
    ("$18", [r"\boxed{18}"], ["1"]),
    ("€1,200.50", [r"\boxed{1200.5}"], ["1200"]),
    (r"\$5 \text{ million}", [r"\boxed{5,000,000}", "5 million dollars"], ["5"]),
    (r"25\%", [r"\boxed{25\%}", "25 percent", r"\boxed{0.25}"], ["26"]),
    (r"90^\circ", ["90°", "90 degrees", r"\boxed{90}"], ["9"]),
    ("-5", ["\N{MINUS SIGN}5", r"\boxed{x = -5}"], ["5"]),
    ("1e-07", [r"\boxed{10^{-7}}", "0.0000001"], ["0", "0.0000002"]),
    (r"\text{Evelyn}", ["Evelyn", r"\boxed{\text{evelyn}}", "The answer is Evelyn."], ["Carla"]),
    (r"\text{(C)}", [r"\boxed{C}", r"\boxed{(C)}"], [r"\boxed{B}"]),
    (r"4:30 \text{ p.m.}", [r"\boxed{4:30 \text{ p.m.}}"], [r"\boxed{4:30 \text{ a.m.}}"]),
    ("1, -2", [r"$\boxed{-2}$ and $\boxed{1}$"], [r"\boxed{1}"]),
    ("3 + 4 = 7 days\n#### 1,200", ["<think>7</think> The answer is 1200.", "#### 1. Add up\nSo 1200"], ["7"]),
    (r"We get $\boxed{x^2+1}$, which is $5$ at $2$.", [r"\boxed{1+x^2}"], ["5", "2"]),
    ("She has 3 and buys 4, so she has 7 apples.", ["7"], ["3"]),
    ("<think>Is it 5?</think><answer>72</answer>", ["72"], ["5"]),
    (
        "72",
        [
            "<answer>72</answer>",
            "<think>5</think>\n<answer>\nIt is 72.\n</answer> Not 5.",
            r"<answer>\boxed{72}</answer>",
        ],
        ["<answer>5</answer> or 72", r"\boxed{72} <answer>5</answer>", "<answer></answer> 72"],
    ),
    (
        "7",
        ["<think>5?</think>7", "5?</think> So 7", "[THINK]5[/THINK]7", r"\boxed{5} is wrong, and it is \boxed{7}"],
        [
            "<think>Perhaps 5, or perhaps 7, no wait",
            r"<think>\boxed{7}</think>",
            "<think>5</think><think>7",
            "[THINK]7",
            "<|channel|>analysis<|message|>7",
            r"\boxed{5} or \boxed{7}",
            "5 or 7",
            r"\boxed{7",
        ],
    ),
]


@pytest.fixture(scope="module", autouse=True)
def _no_process_is_left():
    yield
    maths.close_grader()


@pytest.mark.parametrize(("expected", "right", "wrong"), CASES)
def test_answers_are_graded_by_their_value(expected, right, wrong):
    assert {answer: maths.grade(expected, answer) for answer in right + wrong} == {
        answer: answer in right for answer in right + wrong
    }
    assert maths.why_ungradable({"answer": expected}) is None


@pytest.mark.parametrize(
    ("prompt", "answer", "stopped", "is_right"),
    [
        ("", "Perhaps 5, or perhaps 7", False, False),
        ("", "<answer>7", False, False),
        ("", "So we have\n#### 7", False, False),  # it might have gone on to 72
        ("", "So \\boxed{7}. Next, 5", False, True),
        ("", "The answer is 7. Next, 5", False, True),
        ("", "<answer>It is 7</answer> Next, 5", False, True),
        ("assistant\n<think>\n", r"\boxed{7}", True, False),
        ("assistant\n<think>\nLet me see.", r" \boxed{7}", True, False),
        ("assistant\n<think>\nLet me see.", r" 5?</think>7", True, True),
        ("You may use <think> tags.\nassistant\n", "7", True, True),
        ("assistant\n<think>\n\n</think>\n\n", "7", True, True),
        ("assistant\n<answer>", "7</answer> Next, 5", True, True),
        ("assistant\nIt is \\boxed{", "7}, not 5.", True, True),
    ],
)
def test_an_answer_must_have_been_reached(prompt, answer, stopped, is_right):
    assert maths.grade("7", answer, prompt, stopped) is is_right


def test_the_reward_reads_the_answer_before_the_solution(tmp_path):
    job, working = Grpo(tmp_path, grpo={"rewards": "math"}), "So $x = 7$. Check: $2x = 14$"
    for columns, rewards in [
        ({"solution": working, "answer": 7}, [1, 0]),
        ({"solution": working, "answer": ["7"]}, [1, 0]),
        ({"solution": r"So \boxed{7}. Check: $14$", "answer": " "}, [1, 0]),
        ({"solution": "7", "answer": float("nan")}, [1, 0]),
        ({"answer": None}, [None, None]),
    ]:
        assert scored(job, api.Prompt([0], "?", columns, "here"), ["7", "14"]) == rewards


def test_only_the_graders_own_cpu_time_counts(monkeypatch):
    monkeypatch.setattr(maths, "_CPU_SECONDS", 1)
    assert maths.grade("x + 3", "3 + x")
    [process] = [one for one in reward_processes() if one.ppid() == os.getpid()]  # not its own child
    process.send_signal(signal.SIGSTOP)  # as a machine with no core to spare
    threading.Timer(2, process.send_signal, [signal.SIGCONT]).start()
    assert maths._process.call(1, maths._are_equal, "x + 4", "4 + x", False, cpu_time=True)
    assert maths.grade("x + 18", r"\boxed{9^{9^{9^{9^9}}}}") is False


def test_rows_that_cannot_be_graded_are_bad_rows(tmp_path, capsys):
    bad = [{"answer": "see the figure"}, {"answer": r"\frac{1}{"}, {}, {"solution": "So $x = 7$. Check: $2x = 14$"}]
    rows = [{"prompt": f"#{number}#"} | row for number, row in enumerate([{"answer": "7"}] * 6 + bad)]
    options = {"rewards": "math", "max_new_tokens": 1}
    job = Grpo(tmp_path, rows=rows, grpo=options, data={"split": "50,50"}, eval={"generate": {"max_new_tokens": 1}})
    with pytest.raises(UserError, match="4 of the rows cannot be used") as refusal:
        job.fit()
    assert all(f"line {line}" in str(refusal.value) for line in (7, 8, 9, 10))
    assert not job.run.exists() and not reward_processes()

    job.values["data"]["skip_bad"] = True
    rows = [row | {"answer": r"\frac{14}{2} \text{ apples}"} for row in rows[:6]] + rows[6:]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    always_writing(job, ord("7"))
    job.fit(stop_at=1, eval={"at_start": True})
    assert "bad rows left out: 4" in capsys.readouterr().out
    assert [records(job.run, "eval")[0][name] for name in ("reward", "exact_match")] == [1, 1]
    assert all(one["correct"] for one in job.answers())
    assert main(["eval", str(job.run), "--generate", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["exact_match"] == 1


def rows_of(name):
    return [json.loads(line) for line in shared_file(f"data/{name}").read_text().splitlines()]


@pytest.mark.exhaustive
def test_gsm8k_and_its_own_marks_of_model_answers():
    expected = {row["question"]: row["answer"] for row in rows_of("gsm8k_test.jsonl")}
    assert not any(maths.why_ungradable({"answer": answer}) for answer in expected.values())
    for pair in rows_of("gsm8k_pairs.jsonl"):
        assert maths.grade(expected[pair["prompt"]], pair["chosen"]), pair
        assert not maths.grade(expected[pair["prompt"]], pair["rejected"]), pair


@pytest.mark.exhaustive
def test_math_500s_solutions_reach_their_answers():
    for row in rows_of("math500_test.jsonl"):
        assert maths.why_ungradable(row) is None, row
        assert maths.grade(row["answer"], row["solution"]), row
