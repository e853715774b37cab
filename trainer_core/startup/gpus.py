"""The peak speed and memory of known GPUs, from their makers' data sheets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    flops: float
    """The peak FLOP/s of dense matrix products in half precision."""
    gibibytes: int
    """The memory of the card's largest version."""
    has_bf16: bool = True


GPUS = (
    Gpu("H100 PCIe", 756e12, 80),
    Gpu("H100 NVL", 835e12, 94),
    Gpu("H200 NVL", 835e12, 141),
    Gpu("H100", 989e12, 80),
    Gpu("H200", 989e12, 141),
    Gpu("A100", 312e12, 80),
    Gpu("V100", 125e12, 32, has_bf16=False),
)


def gpu_called(device_name: str) -> Gpu | None:
    """Returns the first known GPU that matches the name that the driver reports."""
    return next((gpu for gpu in GPUS if gpu.name in device_name), None)
