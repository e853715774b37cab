"""Our losses against TRL's. Each side tokenises and batches the same rows by itself."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.finetuning.support import ROWS, task_for
from tests.harness.runs import TINY
from trainer_core.model.frozen import attach

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def random_model(kind, seed, **more):
    torch.manual_seed(seed)
    return kind.from_config(AutoConfig.for_model(**TINY | {"initializer_range": 0.1, "vocab_size": 258, **more}))


@pytest.mark.parametrize("name", ["sft", "reward", "dpo"])
def test_losses_equal_trls(tmp_path, name):
    keys = {
        "prompt": "prompt",
        **({"completion": "response"} if name == "sft" else {k: k for k in ("chosen", "rejected")}),
    }
    rows = [{key: row[source] for key, source in keys.items()} for row in ROWS[:7]]
    task = task_for(tmp_path, rows, name, seq_len=64)
    task.tokenizer.save(tmp_path / "tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer", split_special_tokens=False, pad_token="<pad>")
    common = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    settings = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": []}
    settings |= {"gradient_checkpointing": False, "per_device_eval_batch_size": 7}
    if name == "reward":
        model = random_model(AutoModelForSequenceClassification, 0, num_labels=1)
        theirs = trl.RewardTrainer(copy.deepcopy(model), args=trl.RewardConfig(**settings), **common)
    elif name == "sft":
        model = random_model(AutoModelForCausalLM, 0)
        theirs = trl.SFTTrainer(copy.deepcopy(model), args=trl.SFTConfig(**settings), **common)
    else:
        model, reference = (random_model(AutoModelForCausalLM, seed) for seed in (0, 1))
        theirs = trl.DPOTrainer(*copy.deepcopy([model, reference]), args=trl.DPOConfig(**settings), **common)
        attach(model, "reference", reference)
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset))).item()

    opened = task.datasets()
    batch = task.collate([opened.train(7, 0)[number] for number in range(opened.rows_in(1))])
    ours = task.loss(model, batch).loss.item() / task.measure(batch).weight
    print(f"{name}: ours {ours:.8f}, TRL's {expected:.8f}")
    assert ours == pytest.approx(expected, abs=1e-5, rel=0)
