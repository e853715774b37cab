"""Writes runs that have validation rows and a history: python make_histories.py FOLDER NAME...

`histories/5a900d8` has `corpus` and `examples`, and `histories/97faaf1` has the others. Each run is left stopped, and
`NAME.json` holds the records with which its commit goes on to the end. `bucket` needs an S3 server with a bucket
`runs`. An adapter stores its base's whole path, so choose a FOLDER outside the project.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from making import write_rows
from transformers import AutoConfig, AutoModelForCausalLM

from trainer_core.cli import main as trainer

SIZES = {"vocab_size": 257, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"tie_word_embeddings": True, "initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 256}
COMMON = """seed: 7
optimizer: {lr: 1e-2}
eval: {every: 2, max_samples: 40}
observers: {tensorboard: false}
"""
BASE = "model: {path: base, tokenizer: bytes}\n"
CORPUS = f'task: pretrain\n{BASE}data: {{train: text.jsonl, split: "80,20", seq_len: 8}}\n'
ROWS = 'data: {train: rows.jsonl, split: "75,25", seq_len: 32}\n'
SHORT = "train: {steps: 8, global_batch: 3}\ncheckpoint: {keep: 1}\n"
RECIPES = {
    "corpus": CORPUS + SHORT,
    "examples": f"task: sft\n{BASE}{ROWS}{SHORT}",
    "phases": CORPUS
    + """plugins: [steep.py]
train: {steps: 24, global_batch: 3, spikes: {window: 8, patience: 2, sigma: 20}}
phases: [{after: 10%, train: {global_batch: 4}}, {after: 20, data: {train: annealing.jsonl}}]
checkpoint: {every: 4, keep: 3}
""",
    "qlora": f"task: sft\nmodel: {{path: base, tokenizer: bytes, lora: {{rank: 2}}, quantize: nf4}}\n{ROWS}{SHORT}",
    "grpo": f"task: grpo\n{BASE}{ROWS}{SHORT}"
    "tasks: {grpo: {rewards: [steep.py:low], group: 3, max_new_tokens: 3}}\n",
    "bucket": f"{CORPUS}train: {{steps: 8, global_batch: 3}}\ncheckpoint: {{every: 2}}\nrun_dir: s3://runs/bucket\n",
}
FASTER = ["optimizer.lr=2e-2", "--allow-change", "optimizer.lr"]
BACK = ["--from", "s3://runs/bucket/checkpoints/step-00000002", *FASTER]
# The launches that make the stored run. The last one's arguments also take it to its end.
LAUNCHES = {"phases": [(9, []), (17, FASTER)], "bucket": [(4, []), (5, BACK)]}
STEEP = """from trainer_core import hookimpl


@hookimpl
def trainer_before_backward(step, loss):
    return loss * 50 if step in (13, 14) else None


def low(completion_ids, **_):
    return [-sum(ids) / 1000 for ids in completion_ids]
"""


def copy_of(name, folder):
    if name != "bucket":
        return shutil.copytree(f"runs/{name}", folder)
    import s3fs

    s3fs.S3FileSystem(skip_instance_cache=True).get("runs/bucket/", folder, recursive=True)
    return folder


def make(name):
    Path(f"{name}.yaml").write_text(RECIPES[name] + COMMON)
    for step, words in LAUNCHES.get(name, [(3, [])]):
        assert trainer(["launch", f"{name}.yaml", *words, "--stop-at", str(step)]) == 0
    copy_of(name, "stopped")
    assert trainer(["launch", f"{name}.yaml", *words]) == 0
    records = map(json.loads, Path(copy_of(name, "ended"), "metrics.jsonl").read_text().splitlines())
    kept = [[record.get(key) for key in ("kind", "step", "loss", "data")] for record in records]
    Path(f"{name}.json").write_text(json.dumps({"arguments": words, "records": kept}) + "\n")
    for folder in ("ended", f"runs/{name}"):
        shutil.rmtree(folder, ignore_errors=True)
    for path in (*Path("stopped").glob("logs/*.log"), *Path("stopped").glob(".l*")):
        path.unlink()
    Path("stopped").rename(f"runs/{name}")


def main():
    Path(sys.argv[1], "runs").mkdir(parents=True)
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES)).save_pretrained("base")
    write_rows("text.jsonl", [{"text": f"w{number:03d}" * (2 + number % 3)} for number in range(150)])
    write_rows("annealing.jsonl", [{"text": f"a{number:02d}" * 4} for number in range(20)])
    write_rows(
        "rows.jsonl", [{"prompt": f"Say {number}: ", "response": "ha" * (1 + number % 5)} for number in range(32)]
    )
    Path("steep.py").write_text(STEEP)
    for name in sys.argv[2:]:
        make(name)


if __name__ == "__main__":
    main()
