"""Mistral's own tokenizer files and weight folders."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tests.finetuning.support import task_for, write_rows
from tests.harness.runs import records, shared_file
from trainer_core import EnvTrainer, Recipe, UserError
from trainer_core.cli import main

DATA = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
V3 = "mistral_instruct_tokenizer_240323.model.v3"
PARAMS = {"dim": 16, "n_layers": 1, "head_dim": 8, "hidden_dim": 24, "n_heads": 2, "n_kv_heads": 1, "norm_eps": 1e-5}


def their_ids(tokenizer, messages, tools):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    return tokenizer.encode_chat_completion(ChatCompletionRequest(messages=messages, tools=tools)).tokens


@pytest.mark.parametrize(
    ("file", "count"),
    [
        (V3, 30),
        ("tokenizer.model.v1", 30),
        *(
            pytest.param(file, 300, marks=pytest.mark.exhaustive)
            for file in (V3, "mistral_instruct_tokenizer_241114.model.v7", "tekken_240911.json")
        ),
    ],
)
def test_ids_equal_mistral_commons(tmp_path, file, count):
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    rows = [json.loads(line) for line in shared_file("data/mistral_toolcall.jsonl").read_text().splitlines()[:count]]
    rows = [row for row in rows if "tools" not in row or not file.endswith("v1")]
    theirs = MistralTokenizer.from_file(DATA / file, ValidationMode.finetuning)
    prompting = MistralTokenizer.from_file(DATA / file)
    valid = task_for(tmp_path, rows, model={"tokenizer": str(DATA / file)}, seq_len=16384).datasets().valid
    assert len(valid) == len(rows)
    for number, row in enumerate(rows):
        ours = valid[number][0].sequences[0]
        assert ours.ids.tolist() == their_ids(theirs, row["messages"], row.get("tools"))
        # A turn's tokens are what the package adds for it to the prompt before it.
        turns = []
        for place in (place for place, message in enumerate(row["messages"]) if message["role"] == "assistant"):
            prompt = their_ids(prompting, row["messages"][:place], None)
            turns += their_ids(theirs, row["messages"][: place + 1], None)[len(prompt) :]
        assert ours.ids[ours.in_answer].tolist() == turns


def native_logits(w, ids):
    """One layer as Mistral computes it, with neighbouring features rotated together."""

    def norm(x, name):
        return functional.rms_norm(x, (16,), w[f"{name}.weight"], 1e-5)

    def linear(x, name):
        return x @ w[f"layers.0.{name}.weight"].T

    def heads(x, rotate):
        x = x.view(len(ids), -1, 8).transpose(0, 1)
        turn = torch.polar(torch.ones(()), torch.arange(len(ids))[:, None] * 1e6 ** (-torch.arange(0, 8, 2) / 8))
        return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (4, 2))) * turn).flatten(2) if rotate else x

    x = w["tok_embeddings.weight"][ids]
    q, k, v = (heads(linear(norm(x, "layers.0.attention_norm"), f"attention.w{n}"), n != "v") for n in "qkv")
    mixed = functional.scaled_dot_product_attention(q, k.expand_as(q), v.expand_as(q), is_causal=True)
    x = x + linear(mixed.transpose(0, 1).flatten(1), "attention.wo")
    h = norm(x, "layers.0.ffn_norm")
    x = x + linear(functional.silu(linear(h, "feed_forward.w1")) * linear(h, "feed_forward.w3"), "feed_forward.w2")
    return norm(x, "norm") @ w["output.weight"].T


def test_a_native_folder_opens_trains_and_merges(tmp_path, monkeypatch):
    torch.manual_seed(0)
    layer = {"attention.wq": (16, 16), "attention.wk": (8, 16), "attention.wv": (8, 16), "attention.wo": (16, 16)}
    layer |= {"feed_forward.w1": (24, 16), "feed_forward.w2": (16, 24), "feed_forward.w3": (24, 16)}
    shapes = {f"layers.0.{name}": shape for name, shape in (layer | {"attention_norm": 16, "ffn_norm": 16}).items()}
    shapes |= {"tok_embeddings": (32768, 16), "output": (32768, 16), "norm": 16}
    weights = {f"{name}.weight": torch.randn(shape) / 2 for name, shape in shapes.items()}
    (folder := tmp_path / "native").mkdir()
    save_file(weights, folder / "consolidated.safetensors")
    shutil.copy(DATA / V3, folder / "tokenizer.model.v3")
    (folder / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": 32768}))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]
    values = {
        "task": "sft",
        "run_dir": str(tmp_path / "run"),
        "model": {"path": str(folder), "lora": {}},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])},
        "train": {"steps": 1, "global_batch": 1},
        "optimizer": {"lr": 1e-9},
    }
    EnvTrainer(Recipe.load(values)).fit()
    ids = torch.tensor([1, 3, 16127, 4, 23325, 1504, 2])
    expected = native_logits(weights, ids)
    loss = functional.cross_entropy(expected[3:-1], ids[4:]).item()
    assert records(tmp_path / "run")[0]["loss"] == pytest.approx(loss, abs=1e-5)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    assert main(["chat", str(tmp_path / "run"), "--max-new-tokens=3"]) == 0
    assert main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "adapter")]) == 0
    assert main(["export", str(tmp_path / "run"), "--merge", "--output", str(tmp_path / "merged")]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids[None]).logits[0], expected, atol=1e-4, rtol=0)

    (folder / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": 32768, "moe": {"num_experts": 8}}))
    with pytest.raises(UserError, match=r"has moe.*convert_mistral_weights_to_hf\.py"):
        EnvTrainer(Recipe.load(values)).fit(fresh=True)
