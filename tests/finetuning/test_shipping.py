"""Exports that are checked and uploaded, and talking to a model."""

import base64
import io
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file, save_file

from tests.finetuning.support import END, Job
from tests.finetuning.test_gguf import trained
from tests.finetuning.test_qlora import QLORA, WIDE, in_four_bits
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.jobs import export_check
from trainer_core.jobs.exporting import Export

TOKEN = "hf_madeUpForTheStandIn"


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """With an added token, a chat template, and a base that was published in bf16."""
    job = trained(tmp_path_factory.mktemp("lora"), "llama", lora={"rank": 4})
    config = json.loads((job.start / "config.json").read_text())
    (job.start / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return job


def exporting(job, *flags):
    return main(["export", str(job.run), *map(str, flags)])


def test_the_model_takes_the_precision_of_its_base(tmp_path, capsys):
    job = Job(tmp_path, "sft", train={"steps": 1})
    job.kind.from_pretrained(job.start, dtype=torch.float16).save_pretrained(job.start)
    job.fit()
    right = {name: weight.half() for name, weight in load_file(job.run / "model/model.safetensors").items()}
    job.fit(checkpoint={"precision": "base"})
    assert exporting(job, "--precision=base", "--output", tmp_path / "out") == 0
    for folder in (job.run / "model", tmp_path / "out"):
        torch.testing.assert_close(job.kind.from_pretrained(folder).state_dict(), right, atol=0, rtol=0)
    assert (
        "with transformers: it matches the trained model's token ids, stop tokens and logits" in capsys.readouterr().out
    )
    fresh = {"path": None, "config": WIDE}
    with pytest.raises(UserError, match=r"checkpoint\.precision: .* no base"):
        job.fit(run_dir=str(tmp_path / "fresh"), model=fresh, checkpoint={"precision": "base"})


def test_a_gguf_file_gets_its_modelfile_and_overwrites_nothing(lora, tmp_path, capsys):
    (tmp_path / "Modelfile").write_text("mine")
    assert exporting(lora, "--format=gguf", "--precision=base", "--output", tmp_path / "tuned.gguf") == 0
    printed = capsys.readouterr().out
    assert "in bf16" in printed and "vocabulary, stop tokens and logits (median" in printed and "Not checked" in printed
    assert exporting(lora, "--format=gguf", "--output", tmp_path / "tuned.gguf") == 2
    assert exporting(lora, "--output", tmp_path / "other.gguf") == exporting(lora) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "tuned.Modelfile", "tuned.gguf"]
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert (tmp_path / "tuned.Modelfile").read_text().startswith("FROM ./tuned.gguf\n")


def without_its_adapter(folder):
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({name: weight * ("lora_B" not in name) for name, weight in weights.items()}, file)


def edited(file, change):
    def spoil(folder):
        change(content := json.loads((folder / file).read_text()))
        (folder / file).write_text(json.dumps(content))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (without_its_adapter, [], "logits are off by"),
        (edited("generation_config.json", lambda found: found.update(eos_token_id=9)), ["--merge"], "does not stop"),
        (edited("tokenizer.json", lambda found: found["model"].update(merges=[])), [], "gives different ids"),
        (edited("config.json", lambda found: found.update(hidden_size=8)), ["--merge"], "cannot be loaded"),
        (edited("config.json", lambda found: found.update(hidden_act="relu")), ["--merge", "--precision=bf16"], "off"),
    ],
)
def test_an_export_that_differs_is_not_kept(lora, tmp_path, monkeypatch, capsys, spoil, flags, message):
    def write(*given, real=Export._write):
        spoil(folder := real(*given))
        return folder

    monkeypatch.setattr(Export, "_write", write)
    assert exporting(lora, "--output", tmp_path / "out", *flags) == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
    assert exporting(lora, "--output", tmp_path / "out", "--no-check", *(flags or ["--no-merge"])) == 0


def test_a_gguf_file_with_weights_out_of_order_is_not_kept(lora, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer_core.export.gguf.weights.Llama.stored", lambda self, name, weight: weight)
    assert exporting(lora, "--format=gguf", "--quantize=q8_0", "--output", tmp_path / "tuned.gguf") == 1
    assert not any(tmp_path.iterdir())


def test_what_cannot_be_checked_is_said(lora, tmp_path, monkeypatch, capsys):
    (rows := lora.folder / "rows.jsonl").rename(tmp_path / "moved")
    try:
        assert exporting(lora, "--output", tmp_path / "first") == 0
    finally:
        (tmp_path / "moved").rename(rows)
    assert (
        "with peft: it matches the trained model's token ids, stop tokens and logits, on a sample"
        in capsys.readouterr().out
    )
    monkeypatch.setattr(export_check, "_free_memory", lambda: 1024)
    assert exporting(lora, "--output", tmp_path / "second") == 0
    assert "not loaded back: the check needs" in capsys.readouterr().out


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as one repository needs. Weights go by way of Git LFS, as they do there."""

    def serve(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, reply, status = self.path.partition("?")[0], {}, 200
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status = 401
        elif path == "/api/whoami-v2":
            reply = {"name": "me"}
        elif path == "/api/repos/create":
            status, reply = 200 if hub.private is None else 409, {"url": f"{hub.url}/me/tuned"}
            asked = json.loads(body)
            hub.private = hub.private if status == 409 else asked.get("private", asked.get("visibility") == "private")
        elif path == "/api/models/me/tuned":
            status = 404 if hub.private is None else 200
            reply = {"id": "me/tuned", "private": hub.private, "siblings": [{"rfilename": name} for name in hub.files]}
        elif "/preupload/" in path:
            modes = {one["path"]: one["path"].endswith((".safetensors", ".gguf")) for one in json.loads(body)["files"]}
            kinds = ("regular", "lfs")
            reply = {
                "files": [{"path": p, "uploadMode": kinds[big], "shouldIgnore": False} for p, big in modes.items()]
            }
        elif path.endswith("/objects/batch"):
            places = ((one, {"href": f"{hub.url}/blobs/{one['oid']}"}) for one in json.loads(body)["objects"])
            reply = {"objects": [one | {"actions": {"upload": place}} for one, place in places]}
        elif "/commit/" in path:
            status = 403 if hub.is_full else self.commit(map(json.loads, body.splitlines()))
            reply = {"commitUrl": f"{hub.url}/me/tuned/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(text)

    def commit(self, lines):
        for kind, one in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del self.server.files[one["path"]]
            elif kind != "header":
                content = base64.b64decode(one["content"]) if kind == "file" else self.server.blobs[one["oid"]]
                self.server.files[one["path"]] = content
        return 200

    do_GET = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.files, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        server.private, server.is_full = None, False
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        # The client has read its variables already.
        read = {"ENDPOINT": server.url, "HF_TOKEN_PATH": str(tmp_path / "no-token"), "HF_HUB_DISABLE_XET": True}
        for name, value in read.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_push_is_private_whole_and_has_a_card(lora, hub, tmp_path):
    assert exporting(lora, "--merge", "--push=me/tuned", "--shard-size=100KB") == 0
    assert hub.private is True and "model.safetensors.index.json" in hub.files
    assert exporting(lora, "--merge", "--push=tuned", "--output", tmp_path / "out") == 0
    assert not [name for name, content in hub.files.items() if str(lora.folder.parent).encode() in content]
    card = ModelCard(hub.files.pop("README.md").decode())
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    loss = json.loads((lora.run / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["envtrainer", "sft"]}
    for part in ("`start` (a local folder)", "`rows.jsonl`", f"valid | 2 | `loss` | {loss:.4f}", "lr` | `0.002`"):
        assert part in card.text


def test_what_would_stop_a_push_is_found_first(lora, hub, tmp_path, monkeypatch, capsys):
    def refusal(*flags):
        assert exporting(lora, "--output", tmp_path / "out", *flags) == 2 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "USER/MODEL" in refusal("--push=a/b/c")
    assert "add --merge" in refusal("--push=me/tuned")
    hub.private = False
    assert "me/tuned is public; add --public" in refusal("--merge", "--push=me/tuned")
    monkeypatch.setenv("HF_TOKEN", "hf_anotherMadeUpOne")
    assert "did not confirm your token" in refusal("--merge", "--push=me/tuned")
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a token" in refusal("--merge", "--push=me/tuned")
    assert not hub.files


def test_a_failed_upload_keeps_the_export(lora, hub, tmp_path, capsys):
    hub.is_full, flags = True, ["--format=gguf", "--no-check", "--push=me/tuned", "--public"]
    assert exporting(lora, *flags, "--output", tmp_path / "tuned.gguf") == 1
    assert "cannot upload to me/tuned" in capsys.readouterr().err and (tmp_path / "tuned.gguf").is_file()
    hub.is_full = False
    assert exporting(lora, *flags) == 0
    assert (hub.private, sorted(hub.files)) == (False, ["Modelfile", "README.md", "model.gguf"])


def chat(monkeypatch, capsys, text, source, *flags):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    capsys.readouterr()
    assert main(["chat", str(source), "--max-new-tokens=12", *flags]) == 0
    return capsys.readouterr().out


def escaped(text):
    return "".join(ascii(c)[1:-1] if c not in "\n\t" and (c < " " or "\x7f" <= c <= "\x9f") else c for c in text)


def test_a_chat_is_the_one_that_transformers_has(lora, tmp_path, monkeypatch, capsys):
    merged = tmp_path / "merged"
    assert exporting(lora, "--merge", "--no-check", "--output", merged) == 0
    model, tokenizer = lora.kind.from_pretrained(merged), transformers.AutoTokenizer.from_pretrained(merged)
    turns, answers = [{"role": "system", "content": "Be brief."}], []
    for message in ("why é", "so"):
        turns.append({"role": "user", "content": message})
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        without_token = list(range(len(tokenizer), model.config.vocab_size))
        written = model.generate(**asked, max_new_tokens=12, do_sample=False, suppress_tokens=without_token)
        written = written[0, asked["input_ids"].shape[1] :]
        turns.append({"role": "assistant", "content": tokenizer.decode(written).removesuffix("<|endoftext|>")})
        answers.append(escaped(turns[-1]["content"]) + "\n")
    for source in (lora.run, merged, lora.run / "checkpoints/step-00000002"):
        found = chat(
            monkeypatch, capsys, "why é\n\nso\n/reset\nwhy é", source, "--system=Be brief.", "--prompt-template=chat"
        )
        assert found == "".join([*answers, answers[0]])


def test_a_chat_uses_the_runs_template_stops_and_prints_no_control_character(tmp_path, monkeypatch, capsys):
    job = Job(tmp_path, "sft", data={"prompt_template": "Q: {prompt}\nA:"}, optimizer={"lr": 1e-2}, train={"steps": 50})
    (tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": "hi", "response": "\x1b[2Jé\r"}) + "\n") * 10)
    job.fit()
    assert chat(monkeypatch, capsys, "hi\nhi\n", job.run) == "\\x1b[2Jé\\r\n" * 2
    assert chat(monkeypatch, capsys, "hi\n", job.run, "--temperature=1e-30") == "\\x1b[2Jé\\r\n"
    assert len(set(chat(monkeypatch, capsys, "hi\n" * 3, job.run, "--temperature=9").split("\n"))) > 2
    for flags in (["--system=Hi"], ["--prompt-template=chat"], ["--prompt-template={a} {b}"], ["--temperature=-1"]):
        assert main(["chat", str(job.run), *flags]) == 2


def test_a_four_bit_run_chats_as_peft_with_bitsandbytes(tmp_path, monkeypatch, capsys):
    from peft import PeftModel

    job = Job(tmp_path, "sft", WIDE, model=QLORA, train={"steps": 2})
    job.fit()
    assert exporting(job, "--output", tmp_path / "out") == 0
    assert "Loaded back with peft" in capsys.readouterr().out
    model = PeftModel.from_pretrained(in_four_bits(job), tmp_path / "out").train()
    written = model.generate(torch.tensor([list(b"why")]), max_new_tokens=12, do_sample=False)[0, 3:].tolist()
    right = escaped(bytes(token for token in written if token != END).decode(errors="replace")) + "\n"
    assert [chat(monkeypatch, capsys, "why", source) for source in (job.run, tmp_path / "out")] == [right] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["reward", "t5", "dpo"])
def test_other_tasks_are_loaded_back_too(tmp_path, capsys, name):
    from tests.finetuning.support import TINY_T5

    job = Job(tmp_path, "dpo" if name == "dpo" else "reward", TINY_T5 if name == "t5" else WIDE, train={"steps": 2})
    job.fit()
    assert exporting(job, "--output", tmp_path / "out", "--precision=bf16") == 0
    assert "Loaded back with transformers" in capsys.readouterr().out
    assert name == "dpo" or main(["chat", str(job.run)]) == 2
    shutil.rmtree(job.start)
    assert exporting(job, "--output", tmp_path / "alone") == 0
    assert "not loaded back" in capsys.readouterr().out


def test_chat_gives_content_in_parts_to_a_template_that_needs_it(tmp_path):
    from indexed_data.tokenizer import load_tokenizer
    from trainer_core.jobs.chat import Prompter

    load_tokenizer("bytes").save(tmp_path)
    parts = "{% for m in messages %}<{% for part in m.content %}{{ part.text }}{% endfor %}>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(parts)
    assert bytes(Prompter(tmp_path, None, {}, None).ids([{"role": "user", "content": "why"}])) == b"<why>"
