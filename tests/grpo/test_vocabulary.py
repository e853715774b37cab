"""What a model may write, and the text that its readers are given."""

import json

import pytest
import torch

from indexed_data.tokenizer.byte_level import ByteTokenizer
from tests.finetuning.support import END, Job
from tests.grpo.support import PADDED, Grpo, always_writing, assert_same_run
from tests.harness.layouts import layout_keys
from trainer_core.generate.decoding import Decoding, decode
from trainer_core.model.vocabulary import Vocabulary

MORE = pytest.mark.exhaustive


def test_grpo_and_eval_generate_write_only_tokens_and_keep_added_ones(tmp_path):
    (tmp_path / "own.py").write_text(
        "import random\ndef tags(completions, log_metric, **_):\n"
        "    log_metric('tags', min(text.count('<think>') for text in completions))\n"
        "    return [random.random() for _ in completions]\n"
    )
    keys = {"model": {"add_tokens": ["<think>"]}, "eval": {"generate": {"max_new_tokens": 3}}, "train": {"steps": 1}}
    rows = [{"prompt": f"#{number}#", "answer": "1"} for number in range(10)]
    job = Grpo(tmp_path, PADDED, rows, {"rewards": f"{tmp_path}/own.py:tags", "max_new_tokens": 3}, **keys)
    always_writing(job, 300, 257)
    job.values["tasks"]["grpo"]["temperature"] = 5.0  # some chance of another token, for a gradient
    assert job.fit()[0]["tags"] == 3
    assert {one["answer"] for one in job.answers()} == {"<think>" * 3}


def test_a_gap_between_ids_is_no_token(tmp_path):
    ByteTokenizer().save(tmp_path)
    pipeline = json.loads((tmp_path / "tokenizer.json").read_text())
    del pipeline["model"]["vocab"]["b"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    vocabulary, logits = Vocabulary(tmp_path), torch.zeros(1, 257)
    logits[0, ord("b")], logits[0, ord("c")] = 2, 1
    decoding = Decoding(stops=(), max_new_tokens=2, vocabulary=vocabulary)
    *_, [[answer]] = decode(lambda _: logits, logits.device, [([1], [None])], decoding)
    assert answer.ids == list(b"cc")
    assert vocabulary.text_of([*b"abc", END]) == "ac"


def test_chat_writes_only_tokens_and_keeps_added_ones(tmp_path):
    from trainer_core.jobs.chat import Conversation

    job = Job(tmp_path, "sft", PADDED, model={"add_tokens": ["<think>"]}, train={"steps": 1})
    always_writing(job, 300, 257)
    job.fit()
    conversation = Conversation(job.run, None, None, False)
    assert ["".join(conversation.reply("why", 2, temperature)) for temperature in (0, 1)] == ["<think>" * 2] * 2

    # The tags are the export's own now, and stay in a run that starts from it.
    (tmp_path / "own.py").write_text("tags = lambda completions, **_: [text.count('<think>') for text in completions]")
    (tmp_path / "next").mkdir()
    options = {"rewards": f"{tmp_path}/own.py:tags", "max_new_tokens": 2}
    following = Grpo(tmp_path / "next", grpo=options, model={"path": str(job.run / "model"), "tokenizer": None})
    assert following.fit(stop_at=1)[0]["reward"] == 2


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({}, None),
        pytest.param({"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 3.0}, None, marks=MORE),
        *(pytest.param({}, layout, marks=MORE) for layout in ("fsdp", "tp", "bmtrain3", "deepspeed3")),
    ],
)
def test_a_padded_model_trains_as_it_does_without_its_padding(tmp_path, config, layout):
    job = Grpo(tmp_path, PADDED | config, grpo={"beta": 0.1}, train={"steps": 2}, optimizer={"name": "sgd"})
    found = job.fit(2, **layout_keys(layout)) if layout else job.fit()
    model = job.model()
    model.resize_token_embeddings(257)
    model.save_pretrained(job.start)
    assert_same_run(found, job.fit(run_dir=str(tmp_path / "unpadded")))
