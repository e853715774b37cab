"""What a model may write, and the text that its readers are given."""

import json

import torch

from indexed_data.tokenizer.byte_level import ByteTokenizer
from tests.finetuning.support import END
from tests.grpo.support import Grpo
from tests.harness.runs import TINY
from trainer_core.models.decoding import Decoder
from trainer_core.models.vocabulary import Vocabulary

PADDED = TINY | {"vocab_size": 320}


def always_writing(job, *tokens):
    """Rewrites the model, so that it prefers these ids to all others, and each to those after it."""
    model = job.kind.from_pretrained(job.start)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 30
        model.get_output_embeddings().weight[:, 0] = 0
        for place, token in enumerate(reversed(tokens), 1):
            model.get_output_embeddings().weight[token, 0] = 10 * place
    model.save_pretrained(job.start)


def answers_of(job):
    return [json.loads(line)["answer"] for line in (job.run / "answers.jsonl").read_text().splitlines()]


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
    assert set(answers_of(job)) == {"<think>" * 3}


def test_a_gap_between_ids_is_no_token(tmp_path):
    ByteTokenizer().save(tmp_path)
    pipeline = json.loads((tmp_path / "tokenizer.json").read_text())
    del pipeline["model"]["vocab"]["b"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    vocabulary, logits = Vocabulary(tmp_path), torch.zeros(1, 257)
    logits[0, ord("b")], logits[0, ord("c")] = 2, 1
    decoder = Decoder(run=lambda _: logits, device=logits.device, stops=(), max_new_tokens=2, vocabulary=vocabulary)
    assert decoder.answers([[1]]) == [list(b"cc")]
    assert vocabulary.text_of([*b"abc", END]) == "ac"
