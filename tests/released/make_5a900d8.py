"""Writes the fixtures of 5a900d8: a blend that was made longer, and chats with turns that should not train."""

import os
import sys
from pathlib import Path

from making import stop_part_way, trainer, write_rows

MODEL = """model:
  tokenizer: bytes
  chat_template: plain
  config: {model_type: llama, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2,
           tie_word_embeddings: true}
optimizer: {lr: 1e-2}
checkpoint: {keep: 1}
observers: {tensorboard: false}
"""
BLEND = """task: pretrain
data: {train: [{path: web, weight: 1}, {path: code, weight: 1}], seq_len: 16}
train: {steps: 12, global_batch: 4}
"""
CHATS = """task: sft
data: {train: chats.jsonl, seq_len: 128}
train: {steps: 8, global_batch: 2}
"""


def chat(number):
    ask = {"role": "user", "content": f"Count {number}"}
    wrong, right = ({"role": "assistant", "content": text} for text in ("No idea.", "ha" * (number % 5 + 1)))
    return {"messages": [ask, wrong | {"train": False}, ask, right], "label": number % 4 > 0}


def main():
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    for name in ("web", "code"):
        write_rows("text.jsonl", [{"text": f"{name[0]}{number:03d}" * (1 + number % 4)} for number in range(80)])
        trainer("index", "text.jsonl", "--output", name, "--tokenizer", "bytes", "--workers", "1")
    Path("text.jsonl").unlink()
    write_rows("chats.jsonl", map(chat, range(24)))
    Path("blend.yaml").write_text(BLEND + MODEL)
    Path("chats.yaml").write_text(CHATS + MODEL)
    trainer("launch", "blend.yaml", "train.steps=4")  # and then made longer, which gives its plan a second part
    stop_part_way("blend", 6)
    stop_part_way("chats", 3)


if __name__ == "__main__":
    main()
