"""`--quantize` with llama.cpp's own quantiser."""

import re
import shutil
import signal
import subprocess

import gguf
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetuning.support import ROWS, Job, held_out
from tests.finetuning.test_gguf import SHAPE, exported, llama_cpp, needs_llama_cpp, tokenizer_in, trained
from trainer_core.cli import main
from trainer_core.export.gguf.quantizer import LLAMA_CPP_TYPES

needs_quantizer = pytest.mark.skipif(
    not shutil.which("llama-quantize"), reason="llama.cpp's llama-quantize is not on the PATH"
)
MOVED = r"token at (\S+)% of (\d+) positions in 6 held-out rows.* KL divergence is (\S+), .* from (\S+) to (\S+)"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """As wide as a block of the k-quants."""
    folder = tmp_path_factory.mktemp("wide")
    config = SHAPE | {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06, "eos_token_id": 0}
    model = {"tokenizer": tokenizer_in(folder / "tokenizer", "gpt2")}
    job = Job(
        folder, "sft", config, model=model, data={"prompt_template": "{prompt}:", "pack": False}, train={"steps": 2}
    )
    job.fit()
    return job


def answers_of(model, tokenizer):
    """The log-probabilities before each token of the held-out answers, and those tokens."""
    chances, tokens = [], []
    for row in held_out(ROWS):
        start = len(tokenizer.encode(row["prompt"] + ":"))
        ids = torch.tensor([*tokenizer.encode(row["prompt"] + ":" + row["response"]), tokenizer.eos_token_id])
        chances.append(model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1))
        tokens.append(ids[start:])
    return torch.cat(chances), torch.cat(tokens)


@pytest.mark.parametrize("kind", ["q8_0", pytest.param("Q4_K_M", marks=needs_quantizer)])
def test_it_reports_how_far_the_answers_moved(job, capsys, kind):
    folder = exported(job, "--format=gguf", f"--quantize={kind}")
    assert sorted(path.name for path in folder.iterdir()) == ["Modelfile", "model.gguf"]
    changed, count, divergence, *losses = map(float, re.search(MOVED, capsys.readouterr().out).groups())
    tokenizer = AutoTokenizer.from_pretrained(job.run / "model")
    right, tokens = answers_of(AutoModelForCausalLM.from_pretrained(job.run / "model"), tokenizer)
    found, _ = answers_of(AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf"), tokenizer)
    assert count == len(tokens)
    assert changed == pytest.approx(100 * (right.argmax(1) != found.argmax(1)).sum().item() / count, abs=0.05)
    theirs = functional.kl_div(found, right, reduction="batchmean", log_target=True).item()
    assert divergence == pytest.approx(theirs, rel=0.005) and divergence > 0
    assert losses == pytest.approx([functional.nll_loss(one, tokens).item() for one in (right, found)], abs=1e-4)


@needs_quantizer
@needs_llama_cpp
def test_the_file_is_what_llama_quantize_makes_and_llama_cpp_runs_it(job, tmp_path):
    wide, output = exported(job, "--format=gguf", "--no-check") / "model.gguf", tmp_path / "-a b;$(c)" / "model.gguf"
    subprocess.run(["llama-quantize", wide, tmp_path / "theirs.gguf", "Q4_K_M"], check=True, capture_output=True)
    assert main(["export", str(job.run), "--format=gguf", "--quantize=q4_k_m", "--output", str(output)]) == 0
    assert output.read_bytes() == (tmp_path / "theirs.gguf").read_bytes()
    assert sorted(path.name for path in output.parent.iterdir()) == ["Modelfile", "model.gguf"]
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(output).tensors}
    with llama_cpp(output.parent) as ask:
        assert ask("completion", prompt="why:", n_predict=1, logit_bias=[["a", 100]])["content"] == "a"


@needs_quantizer
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", LLAMA_CPP_TYPES)
def test_every_type_that_is_offered_is_written_and_measured(job, capsys, kind):
    file = exported(job, "--format=gguf", f"--quantize={kind}") / "model.gguf"
    assert gguf.GGUFReader(file).fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"]
    assert re.search(MOVED, capsys.readouterr().out)


@needs_quantizer
@pytest.mark.exhaustive
def test_matrices_that_get_more_bits_are_noted(tmp_path, capsys):
    exported(trained(tmp_path, "qwen3"), "--format=gguf", "--quantize=q4_k_m")
    assert "does not fit the blocks of q4_k_m" in capsys.readouterr().out


def test_a_missing_quantiser_is_refused_before_the_run_is_opened(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["export", "no-run", "--format=gguf", "--quantize=q4_k_m", "--output", str(tmp_path / "a.gguf")]) == 2
    assert "--quantize q4_k_m needs llama.cpp's llama-quantize" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@needs_quantizer
def test_a_quantiser_that_fails_leaves_nothing(job, tmp_path, monkeypatch, capsys):
    # llama-quantize refuses weights that are not numbers, after it has begun to write.
    monkeypatch.setattr("trainer_core.export.gguf.weights.Llama.stored", lambda self, name, weight: weight * torch.nan)
    for name in ("tuned.gguf", "folder"):
        assert main(["export", str(job.run), "--format=gguf", "--quantize=q4_0", "--output", str(tmp_path / name)]) == 1
        assert "llama-quantize failed (" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_an_export_that_is_terminated_leaves_nothing(job, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer_core.export.gguf.weights.Llama.stored", lambda *_: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(["export", str(job.run), "--format=gguf", "--output", str(tmp_path / "tuned.gguf")])
    assert not any(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == before
