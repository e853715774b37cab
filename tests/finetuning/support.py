"""Tiny fine-tuning runs on the `bytes` tokenizer, and plain loops that they must equal."""

import copy
import hashlib
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

from tests.harness.families import class_for
from tests.harness.runs import TINY, TOLERANCES, merged, records
from trainer_core import EnvTrainer, Recipe
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.registry import Registry
from trainer_core.run.plan import Plan, make_plan, training_rows

END = 256
TINY_T5 = {
    **{"model_type": "t5", "vocab_size": 257, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    **{"dropout_rate": 0.0, "eos_token_id": END, "feed_forward_proj": "gated-gelu"},
}
ROWS = [
    {
        "prompt": f"#{number}# " + "why " * (number % 4),
        "response": "so" + " on" * (number * 5 % 7),
        "chosen": "yes" + "!" * (number % 5),
        "rejected": "no" + " way" * (number % 3),
        "p_chosen": (1, 0.8, 0.3)[number % 3],
    }
    for number in range(30)
]


def held_out(rows):
    """The fifth of them that `split: "80,20"` takes. Stored runs rest on this hash of the prompt."""

    def hashed(row):
        text = json.dumps([{"content": row["prompt"], "role": "user"}])
        return hashlib.blake2b(text.encode(), digest_size=8).digest()

    return sorted(rows, key=hashed)[: len(rows) // 5]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def task_of(values):
    recipe = Recipe.load(values)
    registry = Registry()
    registry.check(recipe)
    return registry.task(recipe)


def task_for(folder, rows, task="sft", model=None, **data):
    """A task over these rows, or this path, whose validation set is the same examples in the file's order."""
    path = rows if isinstance(rows, str | Path) else write_rows(folder / "rows.jsonl", rows)
    config = TINY | {"vocab_size": 140000, "max_position_embeddings": 16384}
    model = {"config": config, "tokenizer": "bytes"} | (model or {})
    data = {"train": str(path), "valid": str(path)} | data
    return task_of({"task": task, "model": model, "data": data, "train": {"steps": 1}})


def shown(task):
    """Each example's text, with what carries loss in brackets."""
    texts, valid = [], task.datasets().valid
    for row in (task.show(valid[number]) for number in range(len(valid))):
        pieces = zip(row["input_ids"], row["labels"], strict=True)
        text = "".join(("{}" if y < 0 else "[{}]").format("$" if x == END else chr(x)) for x, y in pieces)
        texts.append(text.replace("][", ""))
    return texts


class Job:
    def __init__(self, folder, task, config=TINY, **changes):
        self.folder, self.run, self.start, self.task = folder, folder / "run", folder / "start", task
        torch.manual_seed(0)
        own, config = class_for(config), transformers.AutoConfig.for_model(**copy.deepcopy(config))
        self.kind = transformers.AutoModel if config.is_encoder_decoder else own
        self.kind.from_config(config).save_pretrained(self.start)
        base = {
            "task": task,
            "device": "cpu",
            "run_dir": str(self.run),
            "model": {"path": str(self.start), "tokenizer": "bytes"},
            "data": {"train": write_rows(folder / "rows.jsonl", ROWS), "split": "80,20", "seq_len": 64},
            "train": {"steps": 8, "global_batch": 5, "micro_batch": 2, "hang_timeout": "2m"},
            "optimizer": {"lr": 2e-3, "weight_decay": 0},
            "schedule": {"name": "constant", "warmup": 0},
            "eval": {"at_start": False},
            "observers": {"tensorboard": False},
        }
        self.values = merged(base, changes)

    def fit(self, nproc=1, stop_at=None, allow_change=(), start_from=None, **changes):
        recipe = Recipe.load(merged(self.values, changes))
        EnvTrainer(recipe, nproc=nproc).fit(stop_at=stop_at, allow_change=allow_change, start_from=start_from)
        return records(recipe.run_dir)

    def steps(self):
        """The file's rows that each step takes. Only their numbers come from the product."""
        task = task_of(self.values)
        datasets = task.datasets()
        plan = make_plan(task.recipe, datasets, Plan(), Progress())
        row = training_rows(plan, datasets)
        for step in range(1, plan.steps + 1):
            text = "".join(task.tokenizer.decode(task.show(row(n))["input_ids"]) for n in plan.rows_of(step))
            numbers = [int(number) for number in re.findall(r"#(\d+)#", text)]
            yield [ROWS[number] for number in numbers[:: 1 if self.task == "sft" else 2]]

    def loss(self, model, reference, rows):
        """One example at a time, with no padding or packing."""
        if self.task == "sft":
            total = -sum(log_probability(model, row["prompt"], row["response"]) for row in rows)
            return total / sum(len(row["response"]) + 1 for row in rows)
        margins = torch.stack(
            [
                self.score(model, reference, row, "chosen") - self.score(model, reference, row, "rejected")
                for row in rows
            ]
        )
        chances = torch.tensor([row["p_chosen"] for row in rows]).to(margins)
        return functional.binary_cross_entropy_with_logits(margins, chances)

    def score(self, model, reference, row, side):
        prompt, answer = row["prompt"], row[side]
        if self.task == "dpo":
            return 0.1 * (log_probability(model, prompt, answer) - log_probability(reference, prompt, answer).detach())
        if model.config.is_encoder_decoder:
            return model(input_ids=ids_of(prompt), decoder_input_ids=ids_of(answer)).last_hidden_state.mean(-1).sum()
        return model(ids_of(prompt + answer)).logits[0, 0]

    def assert_equals_plain_loop(self, model, found, precision="fp32", after_first=None):
        """Trains `model`. `after_first` is the run's own model after one step, for `follow_rounding`."""
        loss_gap, norm_gap = TOLERANCES[precision]
        reference, trained = copy.deepcopy(model), [p for p in model.parameters() if p.requires_grad]
        eps = self.values["optimizer"].get("eps", 1e-8)
        optimizer = torch.optim.AdamW(trained, 2e-3, (0.9, 0.95), eps, weight_decay=0)
        for record, rows in zip(found, self.steps(), strict=True):
            loss = self.loss(model, reference, rows)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            assert record["loss"] == pytest.approx(loss.item(), abs=loss_gap, rel=0), record
            assert record["grad_norm"] == pytest.approx(norm.item(), rel=norm_gap), record
            optimizer.step()
            if after_first and record["step"] == 1:
                follow_rounding(model, after_first, eps)
            optimizer.zero_grad()
        valid = self.loss(model, reference, held_out(ROWS)).item()
        assert records(self.run, "eval")[-1]["loss"] == pytest.approx(valid, abs=loss_gap, rel=0)


def follow_rounding(model, after_first, eps):
    """Takes from the run the few weights whose first update is decided by rounding.

    Adam first moves a weight by lr * g / (|g| + eps). Where the terms of g cancel down to the size of eps, the order of
    their sum changes that by a tenth, and a plain loop misses the tolerances against itself.
    """
    pairs = [
        pair for pair in zip(model.parameters(), after_first.parameters(), strict=True) if pair[0].grad is not None
    ]
    taken = 0
    for own, theirs in pairs:
        undecided = (own.grad.abs() > eps / 1000) & (own.grad.abs() < 10 * eps)
        own.data[undecided] = theirs.data[undecided]
        taken += undecided.sum()
    assert taken < 0.002 * sum(own.numel() for own, _ in pairs)


def round_to_nf4(matrix):
    """In place, by bitsandbytes. It gets whole blocks as rows, since 0.50 misreads the scales of other shapes on a
    CPU."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    blocks = functional.pad(matrix.flatten(), (0, -matrix.numel() % 64)).view(-1, 64)
    rounded = dequantize_4bit(*quantize_4bit(blocks, blocksize=64, quant_type="nf4"))
    matrix.copy_(rounded.flatten()[: matrix.numel()].view_as(matrix))


def ids_of(text):
    return torch.tensor([[*text.encode(), END]])


def log_probability(model, prompt, answer):
    ids = ids_of(prompt + answer)
    each = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return each[len(prompt) - 1 :].double().sum()
