"""Runs llama.cpp's quantiser. It imports nothing slow, so that the command line can ask for it before any work."""

import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from trainer_core.errors import RunError, UserError

OWN_TYPE = "q8_0"
"""The type that the gguf package writes by itself."""
# llama.cpp's smaller types need an importance matrix.
LLAMA_CPP_TYPES = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"),
)
_PROGRAM = "llama-quantize"


def find_quantizer(kind: str) -> str:
    if (program := shutil.which(_PROGRAM)) is None:
        raise UserError(
            f"--quantize {kind} needs llama.cpp's {_PROGRAM}, which is not on the PATH; install llama.cpp "
            f"(`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`), or use --quantize {OWN_TYPE}"
        )
    return program


def quantize(source: Path, target: Path, kind: str, notice: Callable[[str], None]) -> None:
    # Absolute paths, so that no name is read as an option.
    command = [find_quantizer(kind), str(source.absolute()), str(target.absolute()), kind.upper()]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UserError(f"--quantize {kind}: cannot run {command[0]} ({error.strerror}); install it again") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "failed to" in line), lines[-1])
        raise RunError(
            f"{_PROGRAM} failed ({cause:.300}). Nothing was written; check that the disk has room for an fp16 file "
            "too, and that llama.cpp is recent"
        )
    if found := re.search(r"(\d+) of \d+ tensor\(s\) required fallback", done.stderr):
        notice(f"the width of {found[1]} matrices does not fit the blocks of {kind}, so llama.cpp gave them more bits")
