"""Answers written during training, against transformers' `generate` on the export."""

import json

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.finetuning.support import END, ROWS, Job, held_out, task_of, write_rows
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, records
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.evaluate.grading import is_exact_match
from trainer_core.generate.decoding import Decoding, decode

MOST = 12
# An answer follows from its prompt's last letter, so a few steps teach them. The longest is over the limit.
TAUGHT = [
    row | {"prompt": row["prompt"] + "ABCA"[number % 4], "response": ("x", "yes", "0123456789abcd", "x")[number % 4]}
    for number, row in enumerate(ROWS)
]
LIVELY = TINY | {"initializer_range": 0.15}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
FAMILIES = {
    "qwen3_5_text": LINEAR | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False},
    "gemma3_text": WINDOW | {"tie_word_embeddings": False},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"tie_word_embeddings": False},
    "gpt2": {"tie_word_embeddings": False, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def job_for(folder, task="sft", config=LIVELY, **changes):
    """Three batches leave one of two ranks without any."""
    generate = {"max_new_tokens": MOST, "batch_size": 2}
    keys = {"eval": {"every": 12, "generate": generate}, "train": {"steps": 24}, "optimizer": {"lr": 1e-2}}
    data = {"pack": False, "train": write_rows(folder / "taught.jsonl", TAUGHT)}
    return Job(folder, task, config, data=data, **keys | changes)


def answers_of(run, step=None):
    found = map(json.loads, (run / "answers.jsonl").read_bytes().splitlines())
    return [answer for answer in found if step in (None, answer.get("step"))]


def generated(model, ids, **options):
    asked = torch.tensor([ids])
    options |= {"attention_mask": torch.ones_like(asked), "max_new_tokens": MOST, "do_sample": False}
    written = model.generate(asked, **options)
    return written[0, len(ids) :].tolist()


def decoded(model, prompts, stop):
    decoding = Decoding(stops=[stop], max_new_tokens=MOST)
    *_, groups = decode(lambda fn: fn(model), model.device, [(ids, [None]) for ids in prompts], decoding)
    return [answer.ids for [answer] in groups]


def assert_are_transformers(answers, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert [answer["prompt"] for answer in answers] == [row["prompt"] for row in held_out(TAUGHT)]
    for answer in answers:
        right = generated(model, list(answer["prompt"].encode()))
        text = bytes(token for token in right if token != END).decode(errors="replace")
        assert (answer["answer"], answer["stopped"]) == (text, right[-1] == END)


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ("fsdp", "llama"),
        *slow(*((layout, "llama") for layout in ("ddp", "tp", "bmtrain2", "bmtrain3", "deepspeed2", "deepspeed3"))),
        *slow(("fsdp", "qwen3_5_text"), ("bmtrain3", "lfm2"), ("deepspeed3", "gemma3_text")),
    ],
)
def test_two_ranks_write_transformers_answers_and_train_the_same_bits(tmp_path, layout, family):
    job = job_for(tmp_path, config=LIVELY | {"model_type": family} | FAMILIES.get(family, {}), **layout_keys(layout))
    job.fit(2)
    job.fit(2, run_dir=str(mute := tmp_path / "mute"), eval={"generate": None})
    assert len({(run / "model/model.safetensors").read_bytes() for run in (job.run, mute)}) == 1
    assert len({len(answer["answer"]) for answer in answers_of(job.run, 24)}) > 1
    assert_are_transformers(answers_of(job.run, 24), job.run / "model")


@pytest.mark.exhaustive
def test_an_exact_run_answers_alike_on_any_ranks(tmp_path):
    job = job_for(tmp_path, train={"exact": True, "precision": "bf16", "steps": 12})
    job.fit(3, **layout_keys("bmtrain3"))
    job.fit(run_dir=str(tmp_path / "alone"))
    assert answers_of(job.run) == answers_of(tmp_path / "alone")


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma3_text", "mamba", *slow(["gpt_oss"], ["gpt2"])])
def test_padded_batches_with_each_kind_of_cache(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**LIVELY | {"model_type": family} | FAMILIES[family])
    model, widths = AutoModelForCausalLM.from_config(config).eval(), []
    prompts = [list(text.encode()) for text in ("a", "a longer prompt", "middling")]
    right = [generated(model, prompt) for prompt in prompts]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    assert decoded(model, prompts, END) == right
    assert widths == [15] + [1] * (MOST - 1)
    stop = right[0][3]  # the first row now leaves the batch before the others
    assert decoded(model, prompts, stop) == [generated(model, prompt, eos_token_id=stop) for prompt in prompts]


def test_a_cache_of_a_familys_own_class_survives_an_answer_that_ends_early():
    torch.manual_seed(0)
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8}
    own = {"model_type": "minimax", "layer_types": ["linear_attention", "full_attention"], **experts}
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LIVELY | own)).eval()
    prompts = [list(b"first"), list(b"other")]
    right = [generated(model, prompt) for prompt in prompts]
    stop = next(token for token in right[0] if token not in right[1])
    assert decoded(model, prompts, stop) == [right[0][: right[0].index(stop) + 1], right[1]]


@pytest.mark.parametrize(("ranks", "first", "then"), [(1, "ddp", "ddp"), *slow((2, "deepspeed3", "bmtrain3"))])
def test_dpo_keeps_each_answer_once_after_a_crash(tmp_path, capsys, ranks, first, then):
    (tmp_path / "own.py").write_text("def length(prompt, answer, expected):\n    return len(answer) + len(expected)\n")
    job = job_for(tmp_path, "dpo", model={"lora": {"rank": 4}}, train={"steps": 3})
    job.values["eval"]["every"] = 1
    job.values["eval"]["generate"]["score"] = f"{tmp_path}/own.py:length"
    job.fit(ranks, stop_at=1, **layout_keys(first))
    with (job.run / "answers.jsonl").open("a") as file:  # as a kill after the checkpoint leaves it
        file.write(json.dumps(answers_of(job.run)[0] | {"step": 2}) + '\n{"step": 2, "spl')
    job.fit(ranks, **layout_keys(then))
    assert [answer["step"] for answer in answers_of(job.run)] == [1] * 6 + [2] * 6 + [3] * 6
    last = answers_of(job.run, 3)
    assert [one["expected"] for one in last] == [
        r["chosen" if r["p_chosen"] > 0.5 else "rejected"] for r in held_out(TAUGHT)
    ]
    assert_are_transformers(last, job.run / "model")
    score = sum(len(one["answer"] + one["expected"]) for one in last) / 6
    assert records(job.run, "eval")[-1]["score"] == pytest.approx(score)
    capsys.readouterr()
    assert main(["eval", str(job.run), "--env=pytorch", "--generate", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["score"] == pytest.approx(score)


def test_a_score_that_fails_on_an_answer_does_not_end_the_run(tmp_path, capsys):
    (tmp_path / "own.py").write_text("def picky(answer, expected, **_):\n    return 1 / (answer == expected)\n")
    job = job_for(tmp_path, train={"steps": 1})
    job.fit(eval={"generate": {"score": f"{tmp_path}/own.py:picky"}})
    assert records(job.run, "eval")[-1]["score"] is None
    assert "failed on 6 of 6 answers, and raised ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_score_that_hangs_is_ended_once(tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "import time\ndef slow(answer, expected, **_):\n    return answer == expected or time.sleep(600)\n"
    )
    job = job_for(tmp_path, train={"steps": 1, "hang_timeout": "12s"})
    job.fit(eval={"generate": {"score": f"{tmp_path}/own.py:slow"}})
    assert records(job.run, "eval")[-1]["score"] is None
    assert "failed on 1 of 6 answers, and did not return within 6 s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("def answers(self, model, split, max_new_tokens): ...", "Task.answers is no longer.*`questions`"),
        ("def roll_out(self, rows, turn): ...", "Set `rolls_out = True`"),
        ("rolls_out = True", "has no `roll_out`"),
        ("def check(self): return api.Callee()", "api.Callee is no longer.*api.FunctionProcess"),
    ],
)
def test_a_task_written_for_an_earlier_api_is_told_how_to_upgrade(tmp_path, member, message):
    (tmp_path / "plugin.py").write_text(
        "from trainer_core import api\nfrom trainer_core.tasks.sft import SupervisedFineTuning\n"
        f"class Own(SupervisedFineTuning):\n    {member}\n"
        "@api.hookimpl\ndef trainer_register_tasks():\n    return {'own': Own}\n"
    )
    job = job_for(tmp_path, "own", plugins=[str(tmp_path / "plugin.py")])
    with pytest.raises(UserError, match=message):
        job.fit()
    assert not job.run.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "reward"}, "the task reward has no answers"),
        ({"data": {"split": "100"}}, "eval.generate: needs held-out examples"),
        ({"eval": {"generate": {"max_new_tokens": 5000}}}, "exceed the model's 2048 positions"),
        ({"eval": {"generate": {"score": "own"}}}, "file.py:function"),
        ({"eval": {"generate": {"score": "gone.py:own"}}}, "there is no file gone.py"),
        ({"eval": {"generate": {"score": "own.py:txet"}}}, "did you mean text"),
        ({"eval": {"generate": {"score": "own.py:text"}}}, "it returned 'good'"),
        ({"eval": {"generate": {"score": "own.py:short"}}}, "it is given prompt, answer, expected, all by name"),
    ],
)
def test_what_cannot_be_answered_is_refused_before_launch(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("text = lambda **_: 'good'\nshort = lambda answer: 1\n")
    job = job_for(tmp_path)
    with pytest.raises(UserError, match=message):
        job.fit(**changes)
    assert not job.run.exists()


def test_questions_are_whole_where_training_cuts_them(tmp_path):
    values = job_for(tmp_path).values
    values["data"]["max_answer_len"] = 3
    expected = [bytes(question.expected).decode() for question in task_of(values).questions("valid", 4)]
    assert expected == [row["response"] for row in held_out(TAUGHT)[:4]]


def test_exact_match_compares_what_is_marked_as_final():
    assert is_exact_match("<think>5?</think><answer>72</answer>", "72")
    assert is_exact_match("It is \\boxed{72}.", "72")
    assert is_exact_match("So \\boxed{x+1}", "We add, and get $\\boxed{x + 1}$.")
    assert is_exact_match("Hm. <answer>Paris</answer>", "I recall it. <answer> Paris </answer>")
    assert not is_exact_match("\\boxed{5} or \\boxed{72}", "72")
    assert not is_exact_match("<answer>72", "72", stopped=False)


def test_exact_match_looks_past_reasoning():
    final = "<|channel|>final<|message|>"
    assert is_exact_match("<think>#### 3</think>\n\n#### 4", "<think>So.</think> #### 4")
    assert is_exact_match(f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{final}Paris", f"{final}Paris")
    assert not is_exact_match("<think>#### 4</think> #### 3", "#### 4")
    assert not is_exact_match("<think>perhaps #### 4", "#### 4")
    assert not is_exact_match("perhaps #### 4", "So.</think>#### 4", prompt="Sum? <think>\n")
