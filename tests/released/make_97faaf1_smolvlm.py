"""Writes a run of 97faaf1 that trains SmolVLM on text, whose examples that commit did not pack."""

import os
import sys
from pathlib import Path

import torch
from make_97faaf1 import COMMON, SIZES
from making import stop_part_way, write_rows
from transformers import AutoConfig, AutoModelForImageTextToText

RECIPE = """task: sft
model: {path: base, tokenizer: bytes, lora: {rank: 2}}
data: {train: rows.jsonl, seq_len: 96}
train: {steps: 5, global_batch: 2}
optimizer: {lr: 1e-2}
"""
TOWER = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    parts = {
        "text_config": SIZES | {"model_type": "llama"},
        "vision_config": TOWER | {"patch_size": 2, "image_size": 4},
    }
    AutoModelForImageTextToText.from_config(AutoConfig.for_model("idefics3", **parts)).save_pretrained("base")
    write_rows("rows.jsonl", [{"prompt": f"Count to {number}: ", "response": "ha" * number} for number in range(1, 13)])
    Path("smolvlm.yaml").write_text(RECIPE + COMMON)
    stop_part_way("smolvlm", 2)
