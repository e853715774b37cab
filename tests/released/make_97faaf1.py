"""Writes the fixtures of 97faaf1: runs whose recipes leave out every key whose default has changed since."""

import os
import sys
from pathlib import Path

import torch
from making import stop_part_way, write_rows
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM

from indexed_data.tokenizer import load_tokenizer

END = "<|endoftext|>"
SIZES = {"vocab_size": 257, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.5}
SIZES |= {"bos_token_id": 256, "eos_token_id": 256, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
COMMON = "checkpoint: {keep: 1}\nobservers: {tensorboard: false}\n"
RECIPES = {
    "experts": """task: pretrain
model: {path: base, config: {rope_scaling: {rope_type: linear, factor: 2.0}}}
data: {train: text.jsonl, seq_len: 16}
train: {steps: 8}
optimizer: {name: muon, lr: 3e-2}
""",
    "packed": """task: sft
model: {path: base, chat_template: plain}
data: {train: [{path: rows.jsonl}, {path: chats.jsonl}], seq_len: 48, max_prompt_len: 24}
train: {epochs: 2}
""",
    "simpo": """task: dpo
model: {path: base}
data: {train: pairs.jsonl, seq_len: 16}
tasks: {dpo: {loss: simpo}}
train: {epochs: 2}
""",
    "ratings": """task: kto
model: {path: base, lora: {rank: 2}}
data: {train: ratings.jsonl, seq_len: 48}
train: {epochs: 8}
""",
}


def write_base():
    """An expert model with a rotary base of 1e6, and a tokenizer that adds a start token."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **SIZES)).save_pretrained("base")
    load_tokenizer("bytes").save("base")
    tokenizer = Tokenizer.from_file("base/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{END} $A", special_tokens=[(END, 256)])
    tokenizer.save("base/tokenizer.json")


def main():
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_base()
    asked = [(f"Count to {number}: ", "ha" * (1 + number % 5 * 5)) for number in range(24)]
    write_rows("text.jsonl", [{"text": f"w{number:03d}" * 3 + END * (number % 2)} for number in range(80)])
    write_rows("rows.jsonl", [{"prompt": prompt, "response": answer} for prompt, answer in asked])
    turns = ([{"role": "user", "content": text * 2}, {"role": "assistant", "content": "ho"}] for text, _ in asked)
    write_rows("chats.jsonl", [{"messages": messages} for messages in turns])
    write_rows("pairs.jsonl", [{"prompt": prompt, "chosen": answer, "rejected": "no"} for prompt, answer in asked])
    rated = ({"prompt": text, "completion": answer[:8], "label": len(answer) > 2} for text, answer in asked)
    write_rows("ratings.jsonl", rated)
    for name, recipe in RECIPES.items():
        Path(f"{name}.yaml").write_text(recipe + COMMON)
        stop_part_way(name, 2)


if __name__ == "__main__":
    main()
