"""A GPU that torch cannot use is refused, and never traded for the CPU.

nvidia-smi is a script here. A CUDA build is imitated by the answers of torch's own c10/cuda/CUDAFunctions.cpp.
"""

import os

import pytest
import torch

from tests.harness.runs import Tiny
from trainer_core import UserError
from trainer_core.cli import doctor, main
from trainer_core.flagai.ranks import run_on_this_node
from trainer_core.launch.topology import Topology
from trainer_core.startup.devices import choose_layout

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which torch finds no GPU")

WORKING = (0, "Tesla T4, 470.82.01")
NOT_LOADED = (9, "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.")
TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver."
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU."
NO_GPU = "No CUDA GPUs are available"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("devices"), device="auto", train={"steps": 1}, schedule={"warmup": 0})


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(smi=None, error=None, card=False, visible=None):
        """`error` is what a CUDA build raises as it starts. Without one, the build is for CPUs."""

        def start():
            raise RuntimeError(error)

        monkeypatch.setattr(torch.version, "cuda", error and "13.0")
        monkeypatch.setattr(torch.cuda, "init", start)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        if smi:
            (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi[1]}'\nexit {smi[0]}\n")
            script.chmod(0o755)
            monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        (slot := tmp_path / "pci" / "0000:00:1e.0").mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n" if card else "0x8086\n")
        (slot / "class").write_text("0x030200\n")
        monkeypatch.setattr("trainer_core.startup.gpu_faults._PCI_DEVICES", slot.parent)

    return set_up


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"smi": WORKING, "error": TOO_OLD}, "too old (found version 11040)"),
        ({"error": TOO_OLD}, "too old (found version 11040)"),
        ({"smi": WORKING}, "built without CUDA"),
        ({"smi": WORKING, "error": NO_GPU, "visible": "3"}, "check CUDA_VISIBLE_DEVICES"),
        ({"smi": (18, "Failed to initialize NVML: Driver/library version mismatch"), "error": "804"}, "mismatch"),
        ({"smi": NOT_LOADED, "error": NO_DRIVER, "card": True}, "could not communicate"),
    ],
)
def test_a_launch_is_refused_in_the_doctors_words(state, cause, machine, tiny, capsys):
    machine(**state)
    verdict, subject, text = list(doctor._devices())[-1]
    assert (verdict, subject) == ("FAILED", "gpu") and cause in text
    assert main(["launch", tiny.file(), f"run_dir={tiny.folder / 'refused'}"]) == 2
    assert f"device: {text}\nTo use the CPU, set device=cpu" in capsys.readouterr().err
    assert choose_layout(tiny.recipe(device="cpu"), Topology()).device == "cpu"


@pytest.mark.parametrize(
    "state",
    [
        {"error": NO_DRIVER},
        {"smi": (6, "No devices were found"), "error": NO_GPU, "card": True},
        {"smi": NOT_LOADED, "error": NO_DRIVER},
        *({"smi": WORKING, "error": TOO_OLD, "visible": hidden} for hidden in ("", "-1", "NoDevFiles")),
    ],
)
def test_without_a_gpu_or_with_all_hidden_the_cpu_is_used(state, machine, tiny):
    machine(**state)
    assert choose_layout(tiny.recipe(), Topology()).device == "cpu"
    assert list(doctor._devices())[-1].verdict == "ok"


def test_every_command_that_takes_a_device_refuses_it(machine, tiny, capsys):
    tiny.fit()
    machine(WORKING, TOO_OLD)
    run, file = str(tiny.run), tiny.file()
    sweep = ["sweep", file, "seed=1,2", f"run_dir={tiny.folder / 'sweep'}"]
    for words in (["plan", file], ["verify", file], sweep, ["eval", run], ["replay", run, "--step=1"], ["chat", run]):
        assert main(words) == 2, words
        assert "too old" in capsys.readouterr().err, words
    with pytest.raises(UserError, match="too old"):
        run_on_this_node(["script.py"], Topology(nproc=1))
    assert main(["plan", file, "--gpu=H100"]) == 0  # which is for another machine


@pytest.mark.parametrize(
    ("built_for", "card", "runs"),
    [
        ("sm_75 sm_80 sm_90 compute_90", (7, 0), False),
        ("sm_75 sm_80 sm_90", (12, 0), False),
        ("sm_86", (8, 0), False),
        ("sm_75 sm_80 sm_90a", (8, 9), True),
        ("sm_90 compute_90", (12, 0), True),
        ("sm_100 sm_120", (12, 1), True),
    ],
)
def test_a_card_needs_kernels_that_run_on_it(built_for, card, runs, machine, tiny, monkeypatch):
    machine(WORKING, NO_GPU)
    answers = {"is_available": True, "init": None, "device_count": 1, "get_arch_list": built_for.split()}
    for name, answer in (answers | {"get_device_capability": card, "get_device_name": "card"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if runs:
        assert choose_layout(tiny.recipe(), Topology()).device == "cuda"
    else:
        with pytest.raises(UserError, match=rf"none for GPU 0, a card \(sm_{card[0]}{card[1]}\)"):
            choose_layout(tiny.recipe(), Topology())
