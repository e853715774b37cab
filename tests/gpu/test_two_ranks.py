"""Every layout over NCCL. With one GPU, two nodes share it."""

import os

import pytest
import torch

from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny, free_port

pytestmark = pytest.mark.gpu


def on_two_nodes(tiny, *arguments):
    shared, nodes = ["--nnodes=2", "--nproc=1", f"--rendezvous=127.0.0.1:{free_port()}", *arguments], []
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: torch.cuda.device_count()]
    try:
        for node in (0, 1):
            # NCCL refuses two ranks on one GPU of one host. Named apart, they talk through sockets.
            own = {"NCCL_HOSTID": f"node{node}", "NCCL_NET": "Socket", "CUDA_VISIBLE_DEVICES": gpus[node % len(gpus)]}
            nodes.append(tiny.start(*shared, f"--node-rank={node}", env=os.environ | own))
        assert [node.wait(300) for node in nodes] == [0, 0], "\n".join(node.output() for node in nodes)
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    return nodes[0].output()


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
