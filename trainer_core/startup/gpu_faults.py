"""Why torch cannot use this machine's GPUs. To torch, a bad driver looks much like no GPU at all."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from trainer_core.errors import how_to_install

# nvidia-smi's exit statuses.
_NO_DEVICE, _NO_DRIVER, _NO_LIBRARY = 6, 9, 12
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def gpu_fault() -> str | None:
    """Returns why the GPUs cannot be used, and the fix. None if they work, are absent or are hidden on purpose."""
    if are_gpus_hidden():
        return None
    if torch.cuda.is_available():
        return _start_error() or _missing_kernels()
    error = _start_error() if torch.version.cuda else None
    if error and "too old" in error:
        return error
    status, report = _ask_nvidia_smi()
    if status in (None, _NO_DEVICE) or (status in (_NO_DRIVER, _NO_LIBRARY) and not _has_card()):
        return None
    if status:
        return f"the NVIDIA driver does not work ({report}); reinstall it, or reboot after an update"
    if torch.version.cuda is None:
        fix = how_to_install("torch", "--force-reinstall")
        return f"there is a GPU driver, but this torch is built without CUDA; {fix}"
    needs = f"torch needs a driver for CUDA {torch.version.cuda} and sees no GPU, though nvidia-smi lists {report}"
    return f"{needs}; check CUDA_VISIBLE_DEVICES and the driver's version"


def are_gpus_hidden() -> bool:
    """CUDA stops at the first entry that names no device, such as -1, or Slurm's NoDevFiles."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not torch.cuda.is_available() and not re.match(r"\s*(\d|GPU-|MIG-)", visible)


def _start_error() -> str | None:
    """`is_available` gives its reason only once in a process, as a warning. `init` raises it each time."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split()).partition(". ")[0]
        fix = "update the driver, or install a torch that is built for the CUDA version that nvidia-smi shows"
        return f"torch needs a driver for CUDA {torch.version.cuda}, and cannot start ({cause}); {fix}"
    return None


def _missing_kernels() -> str | None:
    built_for = torch.cuda.get_arch_list()
    if torch.version.cuda is None or not built_for:  # AMD's targets follow other rules
        return None
    for number in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(number)
        if not any(_runs_on(target, major, minor) for target in built_for):
            card = f"GPU {number}, a {torch.cuda.get_device_name(number)} (sm_{major}{minor})"
            fix = "install a torch that is built for that card, or leave it out of CUDA_VISIBLE_DEVICES"
            return f"this torch has kernels for {', '.join(built_for)}, and none for {card}; {fix}"
    return None


def _runs_on(target: str, major: int, minor: int) -> bool:
    """Binaries (sm_86) run on later cards of their major version, and PTX (compute_86) on all later cards."""
    kind, _, number = target.partition("_")
    built = divmod(int(number.rstrip("af")), 10)
    return built <= (major, minor) and (kind == "compute" or built[0] == major)


def _ask_nvidia_smi() -> tuple[int | None, str]:
    """Returns the exit status of nvidia-smi, or None if it is not installed, and the first line of its output."""
    if not (program := shutil.which("nvidia-smi")):
        return None, ""
    command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except OSError:  # a container without GPUs may hold an empty file in its place
        return None, ""
    except subprocess.TimeoutExpired:
        return 1, "nvidia-smi gave no answer in a minute"
    return done.returncode, (done.stdout + done.stderr).strip().partition("\n")[0]


def _has_card() -> bool:
    """Images for GPU and CPU nodes alike have nvidia-smi, so its failure alone proves nothing."""
    return any(
        vendor.read_text().strip() == _NVIDIA and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
