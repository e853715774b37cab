"""The peak speed and memory of known GPUs, from their makers' data sheets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    flops: float
    """The peak FLOP/s of dense matrix products in half precision."""
    gibibytes: int
    """The memory of the card's largest version."""
    within_node: float
    """The bytes that it can send each second to the node's other GPUs, by NVLink or else by PCIe."""
    between_nodes: float
    """The same to other nodes. For an NVLink GPU it is that of NVIDIA's DGX, and a PCIe card is given 100 Gb/s."""
    has_bf16: bool = True


GPUS = (
    Gpu("H100 PCIe", 756e12, 80, 64e9, 12.5e9),
    Gpu("H100 NVL", 835e12, 94, 64e9, 12.5e9),
    Gpu("H200 NVL", 835e12, 141, 64e9, 12.5e9),
    Gpu("H100", 989e12, 80, 450e9, 50e9),
    Gpu("H200", 989e12, 141, 450e9, 50e9),
    Gpu("A100", 312e12, 80, 300e9, 25e9),
    Gpu("V100", 125e12, 32, 150e9, 6.25e9, has_bf16=False),
)


def gpu_called(device_name: str) -> Gpu | None:
    """Returns the first known GPU that matches the name that the driver reports."""
    return next((gpu for gpu in GPUS if gpu.name in device_name), None)
