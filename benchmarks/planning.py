"""`trainer plan` against the measured peak: python -m benchmarks.planning"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.speed import SMOL, llama, pretraining
from trainer_core.run.records import read_records

_GPT2 = {"model_type": "gpt2", "n_layer": 6, "n_embd": 512, "n_head": 8, "vocab_size": 8192}
MODELS = {
    "Llama 16M, 2 x 1024": pretraining(llama(256, 4, 50257, tie_word_embeddings=True), 2, 1024),
    "GPT-2 24M, 2 x 512": pretraining({"tokenizer": "bytes", "config": _GPT2}, 2, 512),
    "SmolLM2-135M, 2 x 256": pretraining({"path": SMOL}, 2, 256),
}
LAYOUTS = {
    "pytorch on 1": ["--env=pytorch", "--nproc=1"],
    "fsdp on 2": ["--env=pytorch", "--nproc=2", "backends.pytorch.strategy=fsdp"],
    "bmtrain ZeRO-3 on 2": ["--env=bmtrain", "--nproc=2"],
    "tensor-parallel on 2": ["--env=pytorch", "--nproc=2", "backends.pytorch={strategy: fsdp, tensor_parallel: 2}"],
    "context-parallel on 2": ["--env=pytorch", "--nproc=2", "backends.pytorch={strategy: fsdp, context_parallel: 2}"],
}


def main() -> None:
    print("| Model | Layout | Planned | Measured | Off by |\n|---|---|---|---|---|")
    for model, keys in MODELS.items():
        for layout, flags in LAYOUTS.items():
            if "parallel" in layout and not model.startswith("Llama"):  # the others' layers or heads do not divide
                continue
            with tempfile.TemporaryDirectory() as folder:
                recipe, run = Path(folder, "recipe.yaml"), Path(folder, "run")
                recipe.write_text(yaml.safe_dump(keys | {"run_dir": str(run)}))
                command, arguments = (
                    [sys.executable, "-m", "trainer_core"],
                    [str(recipe), "train.compile=false", *flags],
                )
                planned = json.loads(subprocess.check_output([*command, "plan", *arguments, "--json"]))["memory"]
                subprocess.check_output([*command, "launch", *arguments, "--stop-at=3"])
                measured = max(record["peak_memory"] for record in read_records(run))
            figures = f"{planned / 2**30:.2f} GiB | {measured / 2**30:.2f} GiB | {planned / measured - 1:+.0%}"
            print(f"| {model} | {layout} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
