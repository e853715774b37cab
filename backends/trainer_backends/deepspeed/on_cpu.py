"""Imports DeepSpeed for a CPU: with fp16, and without the shared-memory op that takes a compiler and a minute."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # or each rank would spend seconds on it in its first step
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

del os.environ["DS_ACCELERATOR"]


class _WithHalf(CPU_Accelerator):
    def is_fp16_supported(self) -> bool:
        return True


set_accelerator(_WithHalf())
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
