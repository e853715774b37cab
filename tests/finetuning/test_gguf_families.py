"""SentencePiece models and Gemma 3 as GGUF, in llama.cpp against transformers and mistral-common."""

import copy
import io
import json
import random
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers import AutoTokenizer

from tests.finetuning.support import Job
from tests.finetuning.test_gguf import SHAPE, exported, free_port, llama_cpp, needs_llama_cpp, served
from tests.harness.families import class_for
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.export.gguf.export import check_supported

sentencepiece = pytest.importorskip("sentencepiece")

AWKWARD = [
    "Hello there",
    " one space",
    "     five spaces, and two  ",
    "\n\n\tdef f(x):\r\n        return ﬁ é é",
    "I'VE 1234567 naïve 日本語 🙂 𓀀 \x01",
    "<plan> so <plan>so<plan><plan>\n",
]
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
ROLES = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
TURNS = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)
LLAMA = SHAPE | {"vocab_size": 500, "bos_token_id": 1, "eos_token_id": 2}
# A window that is shorter than the prompts, and the scaled rotation of the 4B and above.
GEMMA = SHAPE | {
    **{"model_type": "gemma3_text", "vocab_size": 500, "head_dim": 32, "query_pre_attn_scalar": 32},
    **{"num_hidden_layers": 6, "sliding_window": 8, "bos_token_id": 2, "eos_token_id": 1},
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_TOWER = {
    **{"model_type": "gemma3", "text_config": GEMMA, "mm_tokens_per_image": 4, "initializer_range": 0.2},
    "vision_config": TOWER | {"image_size": 8, "patch_size": 4},
}


def mistral_file(name):
    return Path(pytest.importorskip("mistral_common").__file__).parent / "data" / name


def learned(**options):
    """The bytes of a small tokenizer.model, made with the settings of Llama 2's."""
    lines = [text.replace("<plan>", "").replace("🙂 𓀀 \x01", "") for text in AWKWARD] + (INST + ROLES).split("}")
    settings = {"model_type": "bpe", "vocab_size": 440, "byte_fallback": True, "split_digits": True, "minloglevel": 2}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    settings |= {"allow_whitespace_only_pieces": True, "character_coverage": 1.0}
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **settings | options)
    return file.getvalue()


def llama_tokenizer(folder, content, files=("tokenizer.model",), model_type="llama", **settings):
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(content)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if "tokenizer.json" in files:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    if "tokenizer.model" not in files:
        (folder / "tokenizer.model").unlink()
    return str(folder)


def gemma_tokenizer(folder):
    """As Gemma 3's has, it has runs of spaces and of line breaks as added tokens."""
    runs = [one * count for one in "▁\n" for count in (2, 3, 4)] + ["\n"]
    ends = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    content = learned(add_dummy_prefix=False, user_defined_symbols=runs, **ends)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=content)
    ids = {pieces.id_to_piece(number): number for number in range(pieces.vocab_size())}
    scores = {piece: pieces.get_score(number) for piece, number in ids.items()}
    merges = transformers.tokenization_utils_base.generate_merges(ids, scores)
    made = transformers.GemmaTokenizer(vocab=ids, merges=merges, add_bos_token=True, chat_template=TURNS)
    made.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in runs])
    made.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    made.save_pretrained(folder)
    return str(folder)


def tuned(folder, config, tokenizer, prompt_template="chat", **model):
    model |= {"tokenizer": tokenizer, "add_tokens": ["<plan>"]}
    data = {"prompt_template": prompt_template, "seq_len": 128}
    job = Job(folder, "sft", config, model=model, data=data, train={"steps": 2})
    start = job.kind.from_pretrained(job.start)
    for name, weight in start.named_parameters():  # Gemma's all start at zero
        if "norm" in name:
            weight.data += torch.randn_like(weight) / 4
    start.save_pretrained(job.start)
    job.fit()
    return job


def chats():
    texts = [*AWKWARD, *jumbles(40)]
    for first, second in pairwise(texts):
        yield [{"role": "user", "content": first}]
        turns = zip(("user", "assistant", "user"), (first, "so on", second), strict=True)
        yield [{"role": role, "content": text} for role, text in turns]


def jumbles(count):
    draw = random.Random(0)
    parts = [*" ".join(AWKWARD).split(" "), *(" " * size for size in (1, 1, 1, 2, 3, 7, 16, 35)), "\n", "....", "er"]
    return ["".join(draw.choices(parts, k=8)) for _ in range(count)]


def prompt_ids(ask, chat):
    """As the server's chat endpoint makes them."""
    return ask("tokenize", content=ask("apply-template", messages=chat)["prompt"], add_special=True)["tokens"]


def with_gelu_in_fp16(model):
    """On a CPU, llama.cpp looks GELU up in a table of fp16 values."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module).__name__ == "GELUTanh":
            module.register_forward_pre_hook(lambda _, given: given[0].half().float())
            module.register_forward_hook(lambda _, given, output: output.half().float())
    return model


def assert_same_answers(ask, model, prompts):
    """`prompts` holds pairs of a chat and its ids."""
    # The server refuses an answer that is not UTF-8, which an untrained model's lone bytes would give.
    first = ask("tokenize", content="\x01")["tokens"][-1] - 1
    banned = list(range(first + 128, first + 256))
    options = {"temperature": 0, "logit_bias": [[token, False] for token in banned], "cache_prompt": False}
    for chat, ids in prompts:
        right = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12, suppress_tokens=banned)
        prompt = ask("apply-template", messages=chat)["prompt"]
        reply = ask("completion", prompt=prompt, n_predict=12, return_tokens=True, **options)
        assert reply["tokens"] == right[0, len(ids) :].tolist()
        reply = ask("completion", prompt=prompt, n_predict=1, n_probs=10, **options)
        found = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
        best = with_gelu_in_fp16(model)(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(10)
        assert found == pytest.approx(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-3)


def assert_llama_cpp_agrees(job, config, raw=lambda text: text, ids_of=None):
    """`raw` turns a text into the raw prompt that must give its ids."""
    folder = job.run / "model"
    model, tokenizer = class_for(config).from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids_of = ids_of or (lambda chat: tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    with llama_cpp(exported(job, "--format=gguf", "--precision=fp32")) as ask:
        for chat in chats():
            assert prompt_ids(ask, chat) == ids_of(chat), chat
        for text in [*AWKWARD, *jumbles(40)]:
            ids = tokenizer.encode(text, add_special_tokens=False)
            assert ask("tokenize", content=raw(text))["tokens"] == ids, text
            assert ask("detokenize", tokens=ids)["content"].lstrip(" ") == text.lstrip(" ")
        asked = [[{"role": "user", "content": text}] for text in AWKWARD[2:]]
        assert_same_answers(ask, model, [(chat, ids_of(chat)) for chat in asked])


def with_a_space(text):
    return text if text.startswith((" ", "<plan>")) else " " + text


@needs_llama_cpp
@pytest.mark.parametrize(
    ("files", "template"),
    [
        (["tokenizer.model"], INST),
        pytest.param(["tokenizer.json"], ROLES, marks=pytest.mark.exhaustive),
        pytest.param(["tokenizer.model", "tokenizer.json"], INST, marks=pytest.mark.exhaustive),
    ],
    ids=["model", "json", "both"],
)
def test_llama_2_gives_the_same_ids_and_answers(tmp_path, capsys, files, template):
    job = tuned(tmp_path, LLAMA, llama_tokenizer(tmp_path / "tokenizer", learned(), files, chat_template=template))
    assert_llama_cpp_agrees(job, LLAMA, with_a_space)
    assert "Chats are not affected; begin a raw prompt with a space" in capsys.readouterr().out


@needs_llama_cpp
@pytest.mark.parametrize(
    ("file", "model_type", "template"),
    [
        (None, "mistral", ROLES),
        pytest.param("tokenizer.model.v1", "mistral", ROLES, marks=pytest.mark.exhaustive),
        pytest.param("tokenizer.model.v1", "llama", INST, marks=pytest.mark.exhaustive),
        pytest.param("mistral_instruct_tokenizer_240323.model.v3", "mistral", INST, marks=pytest.mark.exhaustive),
    ],
    ids=["small", "v1", "v1-as-llama", "v3"],
)
def test_mistral_gives_the_same_ids_and_answers_within_its_window(tmp_path, capsys, file, model_type, template):
    config = LLAMA | {"model_type": "mistral", "vocab_size": 32769 if file else 500, "sliding_window": 128}
    content = mistral_file(file).read_bytes() if file else learned()
    folder = llama_tokenizer(tmp_path / "tokenizer", content, model_type=model_type, chat_template=template)
    assert_llama_cpp_agrees(tuned(tmp_path, config, folder), config, with_a_space)
    assert "context length is the window's 128 tokens" in capsys.readouterr().out


@needs_llama_cpp
@pytest.mark.exhaustive
def test_a_legacy_tokenizer_gives_the_same_ids_for_every_text(tmp_path, capsys):
    content = mistral_file("tokenizer.model.v1").read_bytes()
    folder = llama_tokenizer(tmp_path / "tokenizer", content, model_type="mistral", legacy=True, chat_template=ROLES)
    job = tuned(tmp_path, LLAMA | {"vocab_size": 32001}, folder)
    tokenizer = AutoTokenizer.from_pretrained(job.run / "model")
    with llama_cpp(exported(job, "--format=gguf")) as ask:
        for text in [*AWKWARD, *jumbles(200)]:
            assert ask("tokenize", content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False)
    assert "places a space" not in capsys.readouterr().out


@needs_llama_cpp
@pytest.mark.exhaustive
def test_a_text_format_keeps_the_space_that_training_put_before_it(tmp_path):
    job = tuned(tmp_path, LLAMA, llama_tokenizer(tmp_path / "tokenizer", learned()), "Q: {prompt}\nA:")
    tokenizer = AutoTokenizer.from_pretrained(job.run / "model")
    assert_llama_cpp_agrees(job, LLAMA, with_a_space, lambda chat: tokenizer.encode(f"Q: {chat[-1]['content']}\nA:"))


@needs_llama_cpp
@pytest.mark.parametrize(
    "config",
    [
        WITH_TOWER,
        pytest.param(GEMMA, marks=pytest.mark.exhaustive),
        pytest.param(
            GEMMA | {"sliding_window_pattern": 2, "final_logit_softcapping": 3.0, "tie_word_embeddings": False},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["tower", "text", "variant"],
)
def test_gemma_3_gives_the_same_ids_and_answers(tmp_path, capsys, config):
    assert_llama_cpp_agrees(tuned(tmp_path, config, gemma_tokenizer(tmp_path / "tokenizer")), config)
    printed = capsys.readouterr().out
    assert "places a space" not in printed and ("reads no images" in printed) == (config is WITH_TOWER)


@needs_llama_cpp
@pytest.mark.parametrize(
    "file",
    [
        "mistral_instruct_tokenizer_240323.model.v3",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in (
                "tokenizer.model.v1",
                "mistral_instruct_tokenizer_240216.model.v2",
                "mistral_instruct_tokenizer_241114.model.v7",
            )
        ),
    ],
)
def test_mistrals_own_tokenizer_file_gives_mistral_commons_ids(tmp_path, file):
    path = mistral_file(file)
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    def ids_of(chat, theirs=MistralTokenizer.from_file(path)):  # noqa: B008
        return theirs.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens

    config = LLAMA | {"model_type": "mistral", "vocab_size": 32768, "sliding_window": None}
    data = {"prompt_template": "chat"}
    job = Job(tmp_path, "sft", config, model={"tokenizer": str(path), "lora": {}}, data=data, train={"steps": 2})
    job.fit()
    model = job.kind.from_pretrained(exported(job, "--merge", "--no-check"))
    with llama_cpp(exported(job, "--format=gguf", "--precision=fp32")) as ask:
        for chat in chats():
            for opening in ([], [{"role": "system", "content": "Be brief."}]):
                assert prompt_ids(ask, opening + chat) == ids_of(opening + chat), opening + chat
        asked = [[{"role": "user", "content": text}] for text in AWKWARD[2:]]
        assert_same_answers(ask, model, [(chat, ids_of(chat)) for chat in asked])


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH")
@pytest.mark.exhaustive
# Ollama's sliding window is one token wider than transformers', so these prompts stay within it.
@pytest.mark.parametrize("config", [LLAMA, GEMMA | {"sliding_window": 200}], ids=["llama", "gemma"])
def test_ollama_gives_the_same_prompt_and_next_token(tmp_path, monkeypatch, config):
    place, port = tmp_path / "tokenizer", free_port()
    is_llama = config is LLAMA
    job = tuned(
        tmp_path, config, llama_tokenizer(place, learned(), chat_template=ROLES) if is_llama else gemma_tokenizer(place)
    )
    folder = exported(job, "--format=gguf", "--precision=fp32")
    model, tokenizer = (kind.from_pretrained(job.run / "model") for kind in (job.kind, AutoTokenizer))
    for name, value in {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}.items():
        monkeypatch.setenv(name, value)
    with served(["ollama", "serve"], port) as ask:
        ask("api/show", model="tuned")
        subprocess.run(["ollama", "create", "tuned", "-f", folder / "Modelfile"], check=True)
        compared = 0
        # Ollama's own engine, which runs Gemma, cuts three line breaks into two and one.
        for text in (text for text in [*AWKWARD, *jumbles(20)] if is_llama or "\n\n\n" not in f"\n{text}"):
            chat = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            options = {"num_predict": 1, "temperature": 0, "repeat_penalty": 1, "num_thread": 1}
            reply = ask("api/chat", model="tuned", messages=chat, stream=False, options=options, logprobs=True)
            assert reply["prompt_eval_count"] == len(ids), text
            chance, token = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(0)
            if (word := tokenizer.decode(token).strip()).isalnum():  # Ollama reports no token that prints nothing
                found, compared = reply["logprobs"][0], compared + 1
                # Its cache of keys and values is in fp16.
                assert (found["token"].strip(), found["logprob"]) == (word, pytest.approx(chance.item(), abs=0.02))
        assert compared >= 3


def test_a_gemma_folder_may_have_fewer_rows_than_tokens(tmp_path, capsys):
    """The 1B has no row for its tokenizer's image token."""
    tokenizer = AutoTokenizer.from_pretrained(gemma_tokenizer(tmp_path / "gemma"))
    config = transformers.AutoConfig.for_model(**GEMMA | {"vocab_size": len(tokenizer)})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "gemma")
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "gemma")
    assert main(["export", str(tmp_path / "gemma"), "--format=gguf", "--output", str(tmp_path / "gemma.gguf")]) == 0
    assert "matches the trained model's vocabulary, stop tokens and logits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_pre_attn_scalar": 64}, "query_pre_attn_scalar 64, only 32"),
        ({"layer_types": ["full_attention"] + ["sliding_attention"] * 5}, "even intervals"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_gemma_that_llama_cpp_would_compute_differently_is_refused(tmp_path, capsys, changes, message):
    job = Job(tmp_path, "sft", GEMMA | changes, train={"steps": 1})
    job.fit()
    assert main(["export", str(job.run), "--output", str(tmp_path / "out"), "--format=gguf"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_tokenizer_that_normalises_text_is_refused(tmp_path):
    pytest.importorskip(
        "google.protobuf", "7.36", "transformers reads this file through sentencepiece's newer protobuf"
    )
    folder = Path(llama_tokenizer(tmp_path / "model", learned(normalization_rule_name="nfkc"), model_type="mistral"))
    transformers.MistralConfig(architectures=["MistralForCausalLM"]).save_pretrained(folder)
    with pytest.raises(UserError, match="normalises or splits text"):
        check_supported(folder)
