"""`task: sft` for encoder-decoders, against transformers' own loss and `generate`."""

import io
import json

import peft
import pytest
import transformers

from tests.finetuning.support import END, ROWS, TINY_T5, Job, held_out, ids_of, shown, task_for
from tests.harness.layouts import layout_keys
from tests.harness.runs import hub_model, merged
from trainer_core import UserError
from trainer_core.cli import main

T5 = TINY_T5 | {"decoder_start_token_id": 0}
BART = {"model_type": "bart", "vocab_size": 257, "d_model": 32, "dropout": 0.0, "init_std": 0.2, "eos_token_id": END}
BART |= {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in {"layers": 2, "ffn_dim": 48}.items()}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "forced_eos_token_id": None}


class Seq2Seq(Job):
    def __init__(self, folder, config, **changes):
        super().__init__(folder, "sft", config, **merged({"train": {"steps": 4}}, changes))
        self.kind = transformers.AutoModelForSeq2SeqLM
        model = self.kind.from_config(transformers.AutoConfig.for_model(**config))
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
        model.save_pretrained(self.start)

    def loss(self, model, reference, rows):
        sizes = [len(row["response"]) + 1 for row in rows]
        means = (model(input_ids=ids_of(row["prompt"]), labels=ids_of(row["response"])).loss for row in rows)
        return sum(size * mean.double() for size, mean in zip(sizes, means, strict=True)) / sum(sizes)


@pytest.mark.parametrize(
    ("config", "lora", "tour"),
    [
        (T5, False, ["fsdp", "bmtrain3", "deepspeed3"]),
        (BART, True, ["ddp"]),
        pytest.param(BART, False, ["deepspeed3", "bmtrain3", "fsdp"], marks=pytest.mark.exhaustive),
        pytest.param(T5, True, ["deepspeed3", "fsdp", "bmtrain3"], marks=pytest.mark.exhaustive),
    ],
)
def test_training_and_answers_are_transformers_own(tmp_path, monkeypatch, capsys, config, lora, tour):
    keys = {
        "model": {"lora": {"rank": 2}} if lora else {},
        "eval": {"generate": {"max_new_tokens": 8, "batch_size": 2}},
    }
    job = Seq2Seq(tmp_path, config, **keys)
    # With too little memory to gather the model, one rank runs its encoder while the other decodes or waits.
    (tmp_path / "full.py").write_text("from trainer_core.generate import generator\ngenerator._USABLE_MEMORY = 0\n")
    monkeypatch.setattr("trainer_core.generate.generator._USABLE_MEMORY", 0)  # so that it is put back afterwards
    for step, layout in enumerate(tour, 1):
        stop_at, plugins = step if step < len(tour) else None, [str(tmp_path / "full.py")]
        found = job.fit(min(len(tour), 2), stop_at, plugins=plugins, **layout_keys(layout))

    def loaded(folder):
        if lora:
            return peft.PeftModel.from_pretrained(job.kind.from_pretrained(job.start), folder, is_trainable=True)
        return job.kind.from_pretrained(folder)

    if lora:
        job.fit(run_dir=str(tmp_path / "fresh"), train={"steps": 1}, optimizer={"lr": 1e-30})
    job.assert_equals_plain_loop(loaded(tmp_path / "fresh/model" if lora else job.start), found)
    exported, tokenizer = loaded(job.run / "model"), transformers.AutoTokenizer.from_pretrained(job.run / "model")
    assert isinstance(exported, peft.PeftModelForSeq2SeqLM) == lora
    answers = [json.loads(line) for line in (job.run / "answers.jsonl").read_text().splitlines()][-6:]
    for answer, row in zip(answers, held_out(ROWS), strict=True):
        written = exported.generate(input_ids=ids_of(row["prompt"]), max_new_tokens=8, do_sample=False)[0, 1:].tolist()
        assert (answer["answer"], answer["expected"]) == (
            tokenizer.decode([*filter(END.__ne__, written)]),
            row["response"],
        )
    capsys.readouterr()
    assert main(["export", str(job.run), "--output", str(tmp_path / "out"), *(["--merge"] if lora else [])]) == 0
    assert "Loaded back with transformers" in "".join(capsys.readouterr())
    monkeypatch.setattr("sys.stdin", io.StringIO(held_out(ROWS)[0]["prompt"] + "\n"))
    assert main(["chat", str(tmp_path / "out"), "--max-new-tokens", "8"]) == 0
    assert capsys.readouterr().out == answers[0]["answer"].replace("\0", "\\x00") + "\n"
    assert main(["eval", str(tmp_path / "out"), f"data.valid={tmp_path}/rows.jsonl", "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["valid"]["loss"]
    assert loss == pytest.approx(job.loss(exported, None, ROWS).item(), abs=1e-5)


def test_text_that_t5_has_no_token_for_is_refused_in_an_answer_and_counted_in_a_prompt(tmp_path):
    model = {"config": T5 | {"vocab_size": 32128}, "tokenizer": hub_model("google-t5/t5-small", ("*.json", "*.model"))}
    with pytest.raises(UserError, match=r"line 1: the answer has '\{', which the tokenizer has no token for"):
        task_for(tmp_path, [{"prompt": "As JSON.", "response": 'It is {"a": 1}'}], model=model).datasets()
    summary = task_for(tmp_path, [{"prompt": "Read {this}.", "response": "Done."}], model=model).datasets().summary
    assert "1 with characters that the tokenizer reads as unknown" in summary[1]
    rows = [{"prompt": "List.", "response": text} for text in ("a\nb", "a    b", "a b\n")]
    assert "2 with an answer whose line breaks" in task_for(tmp_path, rows, model=model).datasets().summary[1]
    assert "line breaks" not in task_for(tmp_path, rows, model={"config": T5}).datasets().summary[1]


def test_each_answer_of_a_chat_is_an_example(tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    task = task_for(tmp_path, [{"messages": turns}], model={"config": T5})
    assert shown(task) == ["user: a$[b$]", "user: a\nassistant: b\nuser: c$[d$]"]


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"text": "so"}, {}, "needs a `prompt` for the encoder and a `response`"),
        ({"prompt": " ", "response": "so"}, {}, "the encoder has nothing to read"),
        (ROWS[0], {"train_on_prompt": True}, "data.train_on_prompt: an encoder reads the prompt"),
        (ROWS[0], {"pack": True}, "data.pack: t5"),
    ],
)
def test_what_an_encoder_decoder_cannot_learn_is_refused(tmp_path, row, data, message):
    with pytest.raises(UserError, match=message):
        task_for(tmp_path, [row], model={"config": T5}, **data).datasets()
