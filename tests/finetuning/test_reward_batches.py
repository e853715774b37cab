"""A reward model scores a batch in transformers' `pipeline` as it scores one text, and as we do."""

import json

import pytest
from transformers import AutoTokenizer, pipeline

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import END, ROWS, TINY_T5, Job
from tests.harness.families import FAMILIES
from tests.harness.runs import TINY, records
from trainer_core import score_pairs

GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 1, "n_head": 2, "eos_token_id": END}
MORE = pytest.mark.exhaustive
# The config, the tokenizer's further special tokens and its settings, and model.lora.
CASES = {
    "pad is the end": (TINY | {"pad_token_id": END}, [], {"pad_token": "end"}, None),
    "a spare token": (TINY | {"pad_token_id": END, "vocab_size": 258}, ["<spare>"], {"pad_token": "end"}, None),
    "no pad, on the left": (GPT2, [], {"padding_side": "left"}, None),
    "two pads": (TINY | {"pad_token_id": 257, "vocab_size": 259}, ["<a>", "<b>"], {"pad_token": "<b>"}, None),
    "an ordinary token": (TINY | {"pad_token_id": 0}, [], {}, None),
    "adapter": (TINY | {"pad_token_id": END}, [], {"pad_token": "end"}, {}),
    "adapter with no pad": (TINY, [], {}, {}),
    "towers": (FAMILIES["Gemma 3"], [], {}, None),
}
QUICK = ("a spare token", "adapter with no pad")


@pytest.mark.parametrize("case", [pytest.param(name, marks=() if name in QUICK else MORE) for name in CASES])
def test_batches_score_as_single_texts_and_as_we_do(tmp_path, case):
    config, special, settings, lora = CASES[case]
    job = Job(tmp_path, "reward", config, model={"lora": lora, "tokenizer": None}, train={"steps": 2})
    load_tokenizer("bytes").save(job.start)
    tokenizer = AutoTokenizer.from_pretrained(job.start, split_special_tokens=False)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(job.start)
    file = job.start / "tokenizer_config.json"
    settings = {key: tokenizer.eos_token if value == "end" else value for key, value in settings.items()}
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    job.values["model"]["config"] = {"initializer_range": 0.1}  # which a resume takes from its checkpoint
    job.fit(stop_at=1)
    job.fit()

    served = job.run / ("model" if lora is None else "merged")
    rows = [*ROWS[:3], {"prompt": "ÿþ ", "chosen": "Àÿ", "rejected": "Ā"}]
    texts = [row["prompt"] + row[side] + tokenizer.eos_token for row in rows for side in ("chosen", "rejected")]
    scorer = pipeline("text-classification", str(served), function_to_apply="none")
    assert scorer.tokenizer(texts).input_ids == tokenizer(texts).input_ids
    ours = [score for pair in score_pairs(job.run / "model", rows) for score in pair]
    for size in (1, 8):
        assert [one["score"] for one in scorer(texts, batch_size=size)] == pytest.approx(ours, abs=1e-5)
    if lora is None:
        job.fit(run_dir=str(tmp_path / "next"), model={"path": str(served)}, eval={"at_start": True}, stop_at=1)
        trained = records(job.run, "eval")[-1]["loss"]
        assert records(tmp_path / "next", "eval")[0]["loss"] == pytest.approx(trained, abs=1e-6)


@pytest.mark.parametrize("lora", [None, pytest.param({}, marks=MORE)])
def test_an_encoder_decoder_scores_batches_as_single_pairs(tmp_path, lora):
    job = Job(tmp_path, "reward", TINY_T5, model={"lora": lora}, train={"steps": 1})
    job.fit()
    single = [score for pair in score_pairs(job.run / "model", ROWS[:4], batch_size=1) for score in pair]
    for folder in ("model",) if lora is None else ("model", "merged"):
        batched = [score for pair in score_pairs(job.run / folder, ROWS[:4]) for score in pair]
        assert batched == pytest.approx(single, abs=1e-5)
