"""Writes a QLoRA run of 97faaf1 on a mixture of experts, whose experts that commit did not quantise."""

import os
import sys
from pathlib import Path

from make_97faaf1 import COMMON, write_base
from making import stop_part_way, write_rows

RECIPE = """task: sft
model: {path: base, quantize: nf4, lora: {rank: 2}}
data: {train: rows.jsonl, seq_len: 48}
train: {steps: 5, global_batch: 2}
optimizer: {lr: 1e-2}
"""

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_base()
    write_rows("rows.jsonl", [{"prompt": f"Count to {number}: ", "response": "ha" * number} for number in range(1, 13)])
    Path("qlora.yaml").write_text(RECIPE + COMMON)
    stop_part_way("qlora", 2)
