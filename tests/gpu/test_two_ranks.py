"""Every layout over NCCL. With one GPU, two nodes share it."""

import os
import subprocess

import pytest
import torch

from tests.harness.layouts import layout_keys
from tests.harness.runs import TRAINER, Tiny, free_port, records

pytestmark = pytest.mark.gpu


def on_two_nodes(tiny, *arguments):
    """The commands are not forked, as other tests' are, because CUDA does not survive a fork."""
    command = [*TRAINER, "launch", tiny.folder / "recipe.yaml", "--nnodes=2", "--nproc=1", *arguments]
    command, nodes, log = [*command, f"--rendezvous=127.0.0.1:{free_port()}"], [], tiny.folder / "nodes.txt"
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: torch.cuda.device_count()]
    with log.open("a") as output:
        try:
            for node in (0, 1):
                # NCCL refuses two ranks on one GPU of one host. Named apart, they talk through sockets.
                own = {
                    "NCCL_HOSTID": f"node{node}",
                    "NCCL_NET": "Socket",
                    "CUDA_VISIBLE_DEVICES": gpus[node % len(gpus)],
                }
                words = [*command, f"--node-rank={node}"]
                nodes.append(subprocess.Popen(words, env=os.environ | own, stdout=output, stderr=output))
            assert [node.wait(300) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.kill()
                node.wait()
            print(log.read_text())
    return log.read_text()


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        *((layout, "fp32") for layout in ("ddp", "fsdp", "tp", "cp", "bmtrain3", "deepspeed2", "deepspeed3")),
        *((layout, "bf16") for layout in ("fsdp", "bmtrain2", "deepspeed1", "deepspeed3-offload")),
        *((layout, "fp16") for layout in ("bmtrain3-offload", "deepspeed2")),
    ],
)
def test_a_run_moves_from_one_gpu_to_two_ranks_to_the_cpu(tmp_path, layout, precision):
    tiny = Tiny(tmp_path, train={"steps": 12, "precision": precision, "hang_timeout": "4m"})
    tiny.fit(stop_at=2, device="cuda")
    tiny.file(device="cuda", **layout_keys(layout))
    assert "2 GPU ranks" in on_two_nodes(tiny, "--stop-at=10")
    tiny.assert_equals(tiny.plain(), tiny.fit(), precision)


@pytest.mark.parametrize("env", ["pytorch", "bmtrain", "deepspeed"])
def test_cpu_ranks_train_on_a_machine_with_a_gpu(tmp_path, env):
    tiny = Tiny(tmp_path, env=env, train={"steps": 6})
    subprocess.run([*TRAINER, "launch", tiny.file(), "--nproc=2"], check=True, timeout=200)
    tiny.assert_equals(tiny.plain(), records(tiny.run))
