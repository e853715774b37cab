"""FlagAI scripts, against plain loops fed by torch's own sampler and loader."""

import json
import math
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.harness.runs import TINY, TOLERANCES, records, shared_file, wait_until
from tests.switching import flagai_script as own
from trainer_core import flagai

exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script.py"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def run_script(path, *arguments):
    """In this process, whose workers are warm. Returns the exit status."""
    sys.argv = [str(path), *map(str, arguments)]
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as ending:
        return ending.code
    return 0


def flagai_batches(dataset, ranks, size, epochs):
    """The rows that all ranks together get in each micro-batch."""
    for epoch in range(epochs):
        samplers = [DistributedSampler(dataset, ranks, rank) for rank in range(ranks)]
        for sampler in samplers:
            sampler.set_epoch(epoch + ranks)
        loaders = [DataLoader(dataset, size, sampler=one, drop_last=True, collate_fn=list) for one in samplers]
        yield from ([row for part in parts for row in part] for parts in zip(*loaders, strict=True))


def reference_script(data_prefix):
    text = shared_file("reference-scripts/flagai_llama_pretrain.txt").read_text().partition("\n")[2]
    text = text.replace("llama_bmt_monkey_patch", "trainer_backends.bmtrain")
    text = re.sub(r"^from flagai\.\S+ import", "from trainer_core.flagai import", text, flags=re.MULTILINE)
    Path("pretrain.py").write_text(text.replace("../indexed_dataset/data/demo_text_document", str(data_prefix)))


@pytest.mark.parametrize(
    ("env", "ranks", "data"),
    [
        ("bmtrain", 2, "tiny"),
        pytest.param("pytorch", 1, "tiny", marks=exhaustive),
        pytest.param("deepspeed", 2, "tiny", marks=exhaustive),
        pytest.param("bmtrain", 2, "demo", marks=exhaustive),
    ],
)
def test_the_reference_script_trains_with_only_its_imports_and_data_path_changed(env, ranks, data, tiny):
    prefix = tiny.folder / "corpus" if data == "tiny" else shared_file("data/flagai_indexed") / "demo_text_document"
    reference_script(prefix)
    sizes = {"num_hidden_layers": 1, "vocab_size": 257 if data == "tiny" else 50257, "initializer_range": 0.2}
    model = LlamaForCausalLM(LlamaConfig(**TINY | sizes))
    model.save_pretrained("models/small")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained("models/small")
    config = shared_file("data/configs/flagai_llama_pretrain.yaml")
    flags = ["--yaml_config", config, "--pre_load_dir", "models", "--model_name", "small", "--epochs", "1"]
    flags += ["--env_type", env, "--num_gpus", str(ranks), "--bmt_async_load", "True"]
    done = subprocess.run([sys.executable, "pretrain.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"engine   {env}, {ranks} CPU rank{'s' * (ranks > 1)}, fp16" in done.stdout

    dataset = flagai._build_train_valid_test_datasets(prefix, "mmap", "90,10", [90, 10], 1024, 2023, True)[0]
    batches, found = list(flagai_batches(dataset, ranks, 1, 1)), records("checkpoints_out")
    groups = [{"params": [p], "weight_decay": 1e-3 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, (loss_gap, norm_gap) = torch.optim.AdamW(groups), TOLERANCES["fp16"]
    assert len(found) == len(batches)
    for step, (record, rows) in enumerate(zip(found, batches[: 20 if data == "tiny" else 3], strict=False)):
        ids = torch.stack([torch.tensor(row["input_ids"][:1024]) for row in rows])
        (loss := model(ids, labels=ids).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        rate = 1e-5 * (0.1 + 0.45 * (1 + math.cos(math.pi * step / (len(batches) - 1))))
        assert record["loss"] == pytest.approx(loss.item(), abs=loss_gap, rel=0)
        assert (record["grad_norm"], record["lr"]) == (pytest.approx(norm, rel=norm_gap), pytest.approx(rate))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    trained, start = (LlamaForCausalLM.from_pretrained(path) for path in ("checkpoints_out/model", "models/small"))
    assert trained(ids, labels=ids).loss < start(ids, labels=ids).loss


def assert_plain_result(batches, folder="out"):
    torch.manual_seed(1234)
    model = own.Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=0.1)
    for record, rows in zip(records(folder), batches, strict=True):
        batch = own.collate(rows)
        (loss := model(batch["features"], batch["labels"])["loss"]).backward()
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-5, rel=0)
        assert record["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), 1e-4)
        optimizer.step()
        optimizer.zero_grad()
    valid = own.collate(own.make_rows(7, 9))
    logits = model(valid["features"], valid["labels"])["logits"]
    assert records(folder, "eval")[-1]["hits"] == own.numbers_of_hits(logits, valid["labels"], valid["meta"])
    assert json.loads(Path("rank-0.json").read_text())["bias"] == pytest.approx(model.layers[1].bias.tolist(), abs=1e-5)


def test_a_scripts_own_objects_train_in_flagais_order_and_continue_on_other_ranks(capfd):
    flags = ["--save_dir=out", "--save_interval=3", "--bmt_async_load=True", "--warmup_start_lr=0.1"]
    assert run_script(own.__file__, *flags, "--env_type=bmtrain", "--num_gpus=2", "--deepspeed_config=z.json") == 0
    said = capfd.readouterr().out
    assert said.count("note: warmup_start_lr is not used") == said.count("note: deepspeed_config is not used") == 1
    first, second = sorted(json.loads(Path(f"rank-{rank}.json").read_text())["loading"] for rank in range(2))
    assert first[1] <= second[0]
    for step in (9, 10):
        Path(f"out/checkpoints/step-{step:08d}").rename(f"lost-{step}")
    Path("out/model").rename("lost-model")
    assert run_script(own.__file__, *flags, "--env_type=pytorch", "--batch_size=4") == 0
    assert "continuing after step 6" in capfd.readouterr().out
    assert_plain_result(flagai_batches(own.make_rows(19, 0), 2, 2, 2))


def test_each_rank_may_bring_its_own_data():
    flags = ["--split", "--shuffle_dataset=False", "--gradient_accumulation_steps=2", "--save_dir=out"]
    assert run_script(own.__file__, *flags, "--env_type=pytorchDDP", "--num_gpus=2") == 0
    first, second = own.make_rows(19, 0), own.make_rows(20, 1)
    assert_plain_result([first[start : start + 4] + second[start : start + 4] for start in range(0, 16, 4)] * 2)


def test_load_dir_gives_the_weights_or_the_whole_run():
    assert run_script(own.__file__, "--save_dir=first", "--epochs=1") == 0
    assert run_script(own.__file__, "--save_dir=weights", "--load_dir=first", "--load_type=best", "--epochs=1") == 0
    assert run_script(own.__file__, "--save_dir=whole", "--load_dir=first", "--load_optim=True") == 0
    assert records("weights")[0]["step"] == 1
    assert records("weights")[0]["loss"] < records("first")[0]["loss"]
    assert records("whole")[0]["step"] == 10


def test_faults_end_the_script_with_one_message(capfd):
    Path("config.yaml").write_text("lr: 1e-4\nbatch_size: many\n")
    for flags, status, message in [
        (["--yaml_config=config.yaml"], 2, "config.yaml:2: batch_size: should be a valid integer"),
        (["--model_parallel_size=2"], 2, "model_parallel_size: FlagAI's model parallelism is not supported"),
        (["--lora=True"], 2, "lora: is set, but no weight is frozen"),
        (["--save_dir=out", "--load_dir=out"], 2, "load_dir: out holds no checkpoint"),
        (["--env_type=pytorchDDP", "--num_gpus=2", "--batch_size=11"], 2, "less than a batch for each rank"),
        (["--env_type=pytorchDDP", "--num_gpus=2", "--fail_on=1"], 1, "rank 1 failed first"),
    ]:
        assert run_script(own.__file__, *flags) == status
        assert capfd.readouterr().err.count(message) == 1


def test_arguments_are_read_as_flagai_writes_them():
    Path("config.yaml").write_text("lr: 3e-4\nmine: 1\n---\nlora_target_modules: [wk]\nwandb_key: hush\n")
    arguments = flagai.EnvArgs(epochs=3, fp16=True, colour="red")
    arguments.add_arg("width", default=1, type=int)
    words = "--fp16 False --lr 1 --width 4 --lora_target_modules [a,b] --yaml_config config.yaml"
    found = arguments.parse_args(words.split())
    flagai.EnvTrainer(found)
    assert (found.epochs, found.fp16, found.lr, found.width, found.mine, found.colour) == (3, False, 3e-4, 4, 1, "red")
    assert found.lora_target_modules == ["a", "b", "wk"]
    assert "hush" not in str(found)


def test_the_builders_give_flagais_samples():
    prefix = shared_file("data/flagai_indexed") / "demo_text_document"
    train, valid, test = flagai._build_train_valid_test_datasets(prefix, "mmap", "90,10", [90, 10], 1024, 2023, True)
    assert (len(train), len(valid), test, train[0]["input_ids"][:3].tolist()) == (94, 10, None, [262, 11192, 286])
    build = flagai._build_train_valid_test_weighted_datasets
    blend = build([2, prefix, 1, prefix], "mmap", "90,10", [90, 10], 1024, 2023, True, train_max_num_samples=9)[0]
    members = [flagai._build_train_valid_test_datasets(prefix, "mmap", "90,10", [n], 1024, 2023)[0] for n in (61, 31)]
    first, second = map(iter, members)
    expected = [next(member) for member in [first, second, first] * 3]
    assert [blend[row]["input_ids"].tolist() for row in range(len(blend))] == [
        r["input_ids"].tolist() for r in expected
    ]


@exhaustive
def test_a_signal_to_the_launcher_saves_and_ends_the_script():
    command = [sys.executable, own.__file__, "--env_type=pytorchDDP", "--num_gpus=2", "--epochs=9999", "--save_dir=out"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: Path("out/metrics.jsonl").exists(), "training")
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert list(Path("out/checkpoints").glob("step-*"))
    assert not Path("rank-0.json").exists()


@exhaustive
def test_a_hostfile_starts_the_script_on_each_node(monkeypatch):
    Path("hostfile").write_text("127.0.0.1 slots=1\n127.0.0.1 slots=1\n")
    Path("ssh.sh").write_text('shift 4; exec sh -c "$1"\n')
    monkeypatch.setenv("ENVTRAINER_SSH", "sh ssh.sh")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--env_type", "pytorchDDP", "--num_nodes", 2, "--master_port", port, "--save_dir", "out"]
    assert run_script(own.__file__, *flags) == 0
    assert_plain_result(flagai_batches(own.make_rows(19, 0), 2, 2, 2))
