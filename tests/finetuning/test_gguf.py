"""GGUF exports, as transformers and llama.cpp read them."""

import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
import requests
import tokenizers
import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.finetuning.support import Job, write_rows
from tests.harness.runs import TINY
from trainer_core.cli import main

TEXT = "I'VE 1234567 naïve   cafés;\n\n  it's x+=12 日本語 🙂<plan> so <plan>so\r\n"
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = TINY | {"vocab_size": 400, "hidden_size": 64, "initializer_range": 0.2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": ({"tie_word_embeddings": True, "attention_bias": True}, "smollm"),
    "llama3": ({"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}, r"\p{N}{1,3}"),
    "mistral": ({"model_type": "mistral", "sliding_window": None, "head_dim": 32}, "gpt2"),
    "qwen2": ({"model_type": "qwen2"}, r"\p{N}"),
    "qwen3": ({"model_type": "qwen3", "head_dim": 32}, r"\p{N}"),
}
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH"
)


def tokenizer_in(folder, splitter):
    if splitter in ("gpt2", "smollm"):
        steps = [pre_tokenizers.Digits(individual_digits=True)] * (splitter == "smollm")
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False))
    else:
        steps = [
            pre_tokenizers.Split(tokenizers.Regex(WORDS % splitter), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges="1,3" in splitter))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), tokenizers.decoders.ByteLevel()
    # Merges that cross words, so that a wrong way of splitting gives other ids.
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    learner = tokenizers.trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([TEXT.replace("<plan>", ""), "1234567", "34", "56", "'VE", ";\n"], learner)
    made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=made, eos_token=special[0], chat_template=CHATML).save_pretrained(folder)
    return str(folder)


def trained(folder, family, **model):
    config, splitter = FAMILIES[family]
    model |= {"tokenizer": tokenizer_in(folder / "tokenizer", splitter), "add_tokens": ["<plan>"]}
    data = {"prompt_template": "chat", "seq_len": 128}
    job = Job(folder, "sft", SHAPE | config | {"eos_token_id": 0}, model=model, data=data, train={"steps": 2})
    job.fit()
    return job


def exported(job, *flags):
    output = job.folder / "".join(["out", *flags])
    assert main(["export", str(job.run), "--output", str(output), *flags]) == 0
    return output


def llama_cpp(folder):
    flags = shlex.split("--host 127.0.0.1 -c 256 -t 1 -np 1 -fa off -ctk f32 -ctv f32 --log-disable")
    return served(["llama-server", "-m", folder / "model.gguf", "--port", str(port := free_port()), *flags], port)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def served(command, port):
    with subprocess.Popen(command) as server, requests.Session() as session:
        session.trust_env = False

        def ask(path, **body):
            while server.poll() is None:
                try:
                    if (reply := session.post(f"http://127.0.0.1:{port}/{path}", json=body)).status_code != 503:
                        return reply.json()
                except requests.ConnectionError:
                    pass
                time.sleep(0.05)
            pytest.fail(f"{command[0]} ended")

        try:
            yield ask
        finally:
            server.terminate()


def test_transformers_reads_a_merged_adapter_in_each_precision(tmp_path):
    job = trained(tmp_path, "qwen2", lora={"rank": 4})
    right = AutoModelForCausalLM.from_pretrained(exported(job, "--merge")).state_dict()
    for flag, rounding in {
        "--precision=fp32": 0,
        "--format=gguf": 2**-11,
        "--precision=bf16": 2**-8,
        "--quantize=q8_0": 1 / 200,
    }.items():
        read = AutoModelForCausalLM.from_pretrained(
            exported(job, "--format=gguf", flag), gguf_file="model.gguf", dtype=torch.float32
        )
        for name, weight in read.state_dict().items():
            assert (weight - right[name]).abs().max() <= rounding * right[name].abs().max(), (flag, name)


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_same_ids_prompt_and_probabilities(tmp_path, family):
    job = trained(tmp_path, family)
    model, tokenizer = (kind.from_pretrained(job.run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    chat = [{"role": "user", "content": TEXT}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    with llama_cpp(exported(job, "--format=gguf", "--precision=fp32")) as ask:
        assert ask("apply-template", messages=chat)["prompt"] == prompt
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == ids
        forced = [[tokenizer.convert_tokens_to_ids("a"), 100]]
        reply = ask("completion", prompt=ids, n_predict=1, n_probs=10, logit_bias=forced)
    found = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
    right = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(10)
    assert found == pytest.approx(dict(zip(right.indices.tolist(), right.values.tolist(), strict=True)), abs=1e-3)


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH")
def test_ollama_renders_chats_as_the_template_does(tmp_path, monkeypatch):
    default = '{% if messages[0].role != \'system\' %}<|im_start|>system\nSay """é""".<|im_end|>\n{% endif %}'
    (tmp_path / "chat.jinja").write_text(default + CHATML)
    job = trained(tmp_path, "llama", chat_template=str(tmp_path / "chat.jinja"))
    folder, tokenizer, port = (
        exported(job, "--format=gguf"),
        AutoTokenizer.from_pretrained(job.run / "model"),
        free_port(),
    )
    for name, value in {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}.items():
        monkeypatch.setenv(name, value)
    with served(["ollama", "serve"], port) as ask:
        ask("api/show", model="tuned")
        subprocess.run(["ollama", "create", "tuned", "-f", folder / "Modelfile"], check=True)
        for roles in (
            ["user"],
            ["system", "user"],
            ["user", "assistant", "user"],
            ["system", "user", "assistant", "user"],
        ):
            chat = [{"role": role, "content": f"turn {number}"} for number, role in enumerate(roles)]
            reply = ask("api/chat", model="tuned", messages=chat, stream=False, _debug_render_only=True)
            right = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            assert reply["_debug_info"]["rendered_template"] == right


@needs_llama_cpp
@pytest.mark.exhaustive
def test_smollm2_answers_with_a_new_token_and_stops(tmp_path):
    answers = {"Sky?": "<plan>Look up. Blue.", "What is 12+30?": "<plan>Add. 42"}
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items()]
    rows = [{"messages": chat} for chat in turns] * 2
    (tmp_path / "chatml.jinja").write_text(CHATML)
    model = {
        "path": "HuggingFaceTB/SmolLM2-135M",
        "tokenizer": None,
        "chat_template": str(tmp_path / "chatml.jinja"),
        "add_tokens": ["<plan>"],
    }
    data = {"train": write_rows(tmp_path / "chats.jsonl", rows), "split": "100"}
    job = Job(tmp_path, "sft", model=model, data=data, train={"steps": 45, "global_batch": 2}, optimizer={"lr": 6e-4})
    job.fit()
    model, tokenizer = (kind.from_pretrained(job.run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for flags in ([], ["--quantize=q8_0"]):
        with llama_cpp(exported(job, "--format=gguf", *flags)) as ask:
            assert ask("tokenize", content=TEXT)["tokens"] == tokenizer.encode(TEXT)
            for question, answer in answers.items():
                chat = [{"role": "user", "content": question}]
                asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
                right = model.generate(**asked, do_sample=False, max_new_tokens=20)[0, asked["input_ids"].shape[1] :]
                found = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=20)["choices"][0]
                assert tokenizer.decode(right) == f"{answer}<|im_end|>"
                assert (found["message"]["content"], found["finish_reason"]) == (answer, "stop")


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, [], "this tokenizer, only"),
        ({"hidden_act": "gelu"}, [], "hidden_act gelu"),
        ({"model_type": "gemma"}, [], "GemmaForCausalLM, only"),
        ({}, ["--quantize=q8_0", "--precision=bf16"], "in place of --precision"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, capsys, config, flags, message):
    job = Job(tmp_path, "sft", TINY | config, train={"steps": 1})
    job.fit()
    assert main(["export", str(job.run), "--output", str(tmp_path / "out"), "--format=gguf", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
