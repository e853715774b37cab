"""Libraries print nothing during ordinary commands. These need new processes, since libraries speak when imported."""

import os
import subprocess
import sys

import pytest
import transformers
import yaml

from tests.finetuning.support import Job, write_rows
from tests.harness.runs import TINY

# bitsandbytes complains only on some CPUs and GPUs, so this makes it complain on all.
TRAINER = """
import logging, sys

class Complaints:
    def find_spec(self, name, path=None, target=None):
        if name == "bitsandbytes.backends.cpu.ops":
            logging.getLogger(name).warning("Failed to load CPU gemm_4bit_forward from kernels-community")

sys.meta_path.insert(0, Complaints())
from trainer_core.cli import main
sys.exit(main(sys.argv[1:]))
"""


def stderr_of(*words):
    variables = {name: value for name, value in os.environ.items() if name != "HF_HUB_DISABLE_PROGRESS_BARS"}
    command = [sys.executable, "-c", TRAINER, *map(str, words)]
    done = subprocess.run(command, env=variables, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("quantize", [None, pytest.param("nf4", marks=pytest.mark.exhaustive)])
def test_lora_prints_nothing_from_libraries(quantize, tmp_path):
    model = {"lora": {"rank": 2}, "quantize": quantize}
    job = Job(tmp_path, "sft", TINY | {"hidden_size": 64}, model=model, train={"steps": 1})
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(job.values))
    assert stderr_of("launch", file) == ""
    if quantize:
        assert stderr_of("export", job.run, "--output", tmp_path / "out") == ""
        (own_note,) = stderr_of("eval", tmp_path / "out", f"data.valid={tmp_path / 'rows.jsonl'}").splitlines()
        assert own_note.startswith("note: computing the loss of the task sft")
        assert stderr_of("chat", tmp_path / "out").count("\n") == 1


def test_indexing_does_not_say_that_pytorch_is_missing(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "byt5")  # written in Python, so workers need transformers
    rows = write_rows(tmp_path / "text.jsonl", [{"text": "a"}] * 20_000)  # several batches, so that workers start
    assert (
        stderr_of("index", rows, "--output", tmp_path / "out", "--tokenizer", tmp_path / "byt5", "--workers", 2) == ""
    )
