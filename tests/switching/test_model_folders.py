"""`trainer export` and `trainer eval` on a model or adapter folder, in its run or anywhere else."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import ROWS, Job, held_out, ids_of, write_rows
from tests.harness.runs import TINY, records
from trainer_core import score_pairs
from trainer_core.cli import main

IDS = ids_of("why so")


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        found = main(list(map(str, words)))
        said = capsys.readouterr()
        assert found == status, said.err
        return said.out, said.err

    return command


@pytest.fixture
def scores(run):
    def evaluate(*words):
        out, err = run("eval", *words, "--json")
        return json.loads(out), err

    return evaluate


def trained(folder, task="sft", **changes):
    job = Job(folder, task, train={"steps": 2}, **changes)
    job.fit()
    return job


def logits_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def test_a_runs_model_folder_is_its_step_and_not_the_newest(tmp_path, run, scores):
    job = trained(tmp_path)
    loss = records(job.run, "eval")[-1]["loss"]
    job.fit(train={"steps": 9}, stop_at=4)
    found, notes = scores(job.run / "model")
    assert (found["step"], found["valid"]["loss"]) == (2, loss) and "step-00000002" in notes
    assert "Wrote step 2" in run("export", job.run / "model", "--output", tmp_path / "a")[0]
    assert "chooses among a run's checkpoints" in run("eval", job.run / "model", "--last", status=2)[1]

    shutil.rmtree(job.run / "checkpoints")
    found, notes = scores(job.run / "model")
    assert found["step"] == 2 and found["valid"]["loss"] == pytest.approx(loss, abs=1e-6) and "is gone" in notes
    assert "Loaded back" in run("export", job.run / "model", "--output", tmp_path / "b")[0]
    assert all(torch.equal(logits_of(tmp_path / name), logits_of(job.run / "model")) for name in "ab")
    write_rows(tmp_path / "rows.jsonl", ROWS[:20])
    assert "add data.valid=PATH" in run("eval", job.run / "model", status=2)[1]


def test_named_validation_data_replaces_the_rows_that_a_run_split_off(tmp_path, scores):
    job = trained(tmp_path)
    expected = job.loss(job.kind.from_pretrained(job.run / "model"), None, ROWS[:7]).item()
    for target in (job.run, job.run / "model"):
        found, _ = scores(target, f"data.valid={write_rows(tmp_path / 'other.jsonl', ROWS[:7])}")
        assert found["valid"]["loss"] == pytest.approx(expected, abs=1e-5)


def test_an_edited_model_folder_is_not_replaced_by_its_checkpoint(tmp_path, run, scores):
    job = trained(tmp_path, checkpoint={"precision": "bf16"})
    model = job.run / "model"
    assert "was written from" in scores(model)[1]
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "chat_template.jinja differs" in run("export", model, "--output", tmp_path / "out")[0]
    assert (tmp_path / "out/chat_template.jinja").is_file()
    (model / "chat_template.jinja").unlink()
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][5] *= 50
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    found, notes = scores(model)
    expected = job.loss(job.kind.from_pretrained(model, dtype=torch.float32), None, held_out(ROWS)).item()
    assert found["valid"]["loss"] == pytest.approx(expected, abs=1e-5) and "lm_head.weight differs" in notes


def test_a_transformers_folder(tmp_path, run, scores):
    job = Job(tmp_path, "sft", TINY | {"tie_word_embeddings": True, "max_position_embeddings": 64})
    load_tokenizer("bytes").save(job.start)
    model = job.kind.from_pretrained(job.start)
    out, _ = run("export", job.start, "--precision", "bf16", "--output", tmp_path / "half")
    assert "Wrote the model" in out and "Loaded back with transformers" in out
    for name, weight in load_file(tmp_path / "half/model.safetensors").items():
        assert torch.equal(weight, model.get_parameter(name).bfloat16())

    assert "data.valid=PATH" in run("eval", job.start, status=2)[1]
    found, _ = scores(job.start, f"data.valid={tmp_path / 'rows.jsonl'}")
    assert found["step"] is None and found["valid"]["loss"] == pytest.approx(
        job.loss(model, None, ROWS).item(), abs=1e-5
    )
    text = write_rows(tmp_path / "text.jsonl", [{"text": "a" * 16}])
    out, _ = run("eval", job.start, f"data.valid={text}", "data.seq_len=16")
    ids = ids_of("a" * 16)
    assert out.startswith(f"valid: loss {model(ids, labels=ids).loss.item():.4f}")
    for words, message in {
        ("data.valid=nowhere.jsonl",): "error: data.valid: nowhere.jsonl is not a file",
        (f"data.valid={text}", f"model.path={tmp_path / 'half'}"): "would replace the folder's weights",
        (f"data.valid={tmp_path / 'rows.jsonl'}", "task=dpo"): "needs the run's checkpoint",
        (f"data.valid={tmp_path / 'rows.jsonl'}", "task=reward"): "error: model: ",
    }.items():
        assert message in run("eval", job.start, *words, status=2)[1]


def test_a_peft_folder_whose_base_has_moved(tmp_path, run, scores):
    job = Job(tmp_path, "sft")
    load_tokenizer("bytes").save(job.start)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(job.kind.from_pretrained(job.start), settings)
    model.save_pretrained(adapter := tmp_path / "adapter")
    run("export", adapter, "--output", tmp_path / "again")
    again = peft.PeftModel.from_pretrained(job.kind.from_pretrained(job.start), tmp_path / "again")
    assert torch.equal(again(IDS).logits, model(IDS).logits)

    (tmp_path / "moved").mkdir()
    base = job.start.rename(tmp_path / "moved/start")
    assert "--base PATH" in run("export", adapter, "--merge", "--output", tmp_path / "whole", status=2)[1]
    shutil.copy(base / "generation_config.json", adapter)
    assert f"cannot open the base model of {adapter}: there is no folder" in run("chat", adapter, status=2)[1]
    assert "Loaded back" in run("export", adapter, "--merge", "--base", base, "--output", tmp_path / "whole")[0]
    torch.testing.assert_close(logits_of(tmp_path / "whole"), model(IDS).logits, atol=1e-5, rtol=0)
    found, _ = scores(adapter, f"data.valid={tmp_path / 'rows.jsonl'}", f"model.path={base}")
    assert found["valid"]["loss"] == pytest.approx(job.loss(model, None, ROWS).item(), abs=1e-5)


@pytest.mark.exhaustive
def test_the_folders_of_a_4_bit_run(tmp_path, run, scores):
    job = trained(tmp_path, config=TINY | {"hidden_size": 64}, model={"quantize": "nf4", "lora": {"rank": 2}})
    assert "was written from" in run("export", job.run / "merged", "--output", tmp_path / "a")[0]
    assert "holds a full model" in run("export", job.run / "merged", "--no-merge", "--output", "x", status=2)[1]
    copy = shutil.copytree(job.run / "model", tmp_path / "copy")
    run("export", copy, "--merge", "--output", tmp_path / "b")
    assert all(torch.equal(logits_of(tmp_path / name), logits_of(job.run / "merged")) for name in "ab")
    valid = write_rows(tmp_path / "valid.jsonl", held_out(ROWS))
    found, _ = scores(copy, f"data.valid={valid}", "--nproc", "2")
    assert found["valid"]["loss"] == pytest.approx(records(job.run, "eval")[-1]["loss"], abs=1e-5)


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.exhaustive)])
def test_a_copied_reward_model(lora, tmp_path, run, scores):
    job = trained(tmp_path, "reward", model={"lora": lora})
    copy = shutil.copytree(job.run / "model", tmp_path / "copy")
    run("export", copy, "--merge", "--output", tmp_path / "out")
    torch.testing.assert_close(score_pairs(tmp_path / "out", ROWS[:3]), score_pairs(copy, ROWS[:3]), atol=1e-5, rtol=0)
    found, _ = scores(copy, f"data.valid={write_rows(tmp_path / 'valid.jsonl', held_out(ROWS))}")
    assert found["valid"]["loss"] == pytest.approx(records(job.run, "eval")[-1]["loss"], abs=1e-5)


def test_no_tensor_is_dropped_or_made_up_in_silence(tmp_path, run):
    config = transformers.AutoConfig.for_model(**TINY | {"tie_word_embeddings": True})
    transformers.AutoModelForTokenClassification.from_config(config).save_pretrained(tmp_path / "tagger")
    assert "holds a LlamaForToken" in run("export", tmp_path / "tagger", "--output", tmp_path / "x", status=2)[1]
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "more")
    file = tmp_path / "more/model.safetensors"
    save_file(load_file(file) | {"v_head.weight": torch.ones(2)}, file, {"format": "pt"})
    assert "no place for v_head.weight" in run("export", tmp_path / "more", "--output", tmp_path / "y")[0]
    (tmp_path / "more/config.json").write_text("{")
    assert "cannot read the model in" in run("export", tmp_path / "more", "--output", tmp_path / "z", status=2)[1]


@pytest.mark.exhaustive
def test_a_copied_folder_scores_a_benchmark_as_its_run_does(tmp_path, scores):
    job = trained(tmp_path)
    task = {
        **{"task": "choices", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"},
        "dataset_kwargs": {"data_files": {"test": write_rows(tmp_path / "questions.jsonl", ROWS[:3])}},
        **{"doc_to_text": "prompt", "doc_to_target": "response"},
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (file := tmp_path / "choices.yaml").write_text(json.dumps(task))
    copy = shutil.copytree(job.run / "model", tmp_path / "copy")
    ours, theirs = (scores(source, "--benchmark", file)[0]["benchmark/choices"] for source in (copy, job.run))
    assert ours["perplexity"] == theirs["perplexity"]
