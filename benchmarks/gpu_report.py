"""All that is worth knowing from a machine's GPU, in one file to send us: make gpu-report [ARGS='--part 1']

It needs no network, each part ends within ten minutes, and a failure ends nothing. With no GPU it is a rehearsal.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
PART_SECONDS, LINES_KEPT = 570, 300
EXPERTS = "tests/gpu/test_experts.py"
MACHINE = """
import os, platform, torch
from importlib import metadata
print("Python", platform.python_version(), "|", len(os.sched_getaffinity(0)), "cores | CUDA", torch.version.cuda)
found = {one.name.lower(): one.version for one in metadata.distributions()}
print({name: found.get(name) for name in ("torch", "triton", "transformers", "deepspeed", "bmtrain", "peft")})
print([str(torch.cuda.get_device_properties(n)).partition(", uuid")[0] for n in range(torch.cuda.device_count())])
"""


@dataclass(frozen=True)
class Check:
    title: str
    arguments: list[str]
    """Of `python`."""
    seconds: int


def parts(has_gpu: bool, scratch: Path) -> dict[int, list[Check]]:
    headline = ["-m", "trainer_core", "launch", "recipes/llama_pretrain.yaml", "--env", "bmtrain"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--dist=worksteal"]
    speed = ["-m", "benchmarks.speed", *(["1B", "--rounds=3"] if has_gpu else ["start", "--rounds=2"])]

    def against(*peers: str) -> list[str]:
        return [*speed, *(f"--only={peer}" for peer in peers)]

    kernels = ["-n8", "-m", "gpu", "tests/gpu/test_kernels.py"] if has_gpu else ["tests/shadow", "-k", "window"]
    others = [
        "-n8",
        "-m",
        "gpu",
        "tests/gpu",
        "tests/backends",
        "--ignore=tests/gpu/test_kernels.py",
        f"--ignore={EXPERTS}",
    ]
    experts = ["-n4", "-m", "gpu", EXPERTS] if has_gpu else ["tests/shadow", "-k", "expert or bias"]
    return {
        1: [
            Check("The headline command", [*headline, f"run_dir={scratch}/run"], 300),
            Check("The machine", ["-c", MACHINE], 60),
            Check("trainer doctor", ["-m", "trainer_core", "doctor"], 120),
            Check("Speed against Trainer", against("Trainer", "ours env=bmtrain"), 400),
        ],
        2: [Check("Every task and engine", [*pytest, *(others if has_gpu else ["-n2", "tests/shadow"])], PART_SECONDS)],
        3: [
            Check("The fast kernels' results", [*pytest, *kernels], 240),
            Check("An exact run's speed", against("ours train.exact=true"), 200),
            Check("The fast kernels' speed", ["-m", "benchmarks.kernels"], 120),
            Check(
                "The other engines' speed", against("ours env=deepspeed", "ours backends.pytorch.strategy=fsdp"), 400
            ),
        ],
        4: [
            Check("Experts, wide heads and 4-bit weights", [*pytest, *experts], 270),
            Check("Decoding with CUDA graphs", ["-m", "benchmarks.speed", "graphs", "--rounds=3"], 120),
            Check("Muon's update", ["-m", "benchmarks.muon", *(["--width=2048"] if has_gpu else [])], 300),
        ],
    }


def outcome(check: Check, seconds_left: float) -> tuple[str, str]:
    """A verdict, and what the check printed."""
    if (limit := min(check.seconds, seconds_left)) < 5:
        return "not run, for lack of time", ""
    started, offline = time.monotonic(), psutil.Process().environ() | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen([sys.executable, *check.arguments], cwd=ROOT, env=offline, stdout=output, stderr=output)
        try:
            verdict = "passed" if (status := process.wait(limit)) == 0 else f"FAILED with status {int(status)}"
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            verdict = "FAILED to end in time"
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        output.seek(0)
        lines = output.read().replace(str(Path.home()), "~").splitlines()
    if len(lines) > LINES_KEPT:
        lines[LINES_KEPT // 3 : -LINES_KEPT * 2 // 3] = ["..."]
    return f"{verdict} ({time.monotonic() - started:.0f} s)", "\n".join(lines)


def section(number: int, check: Check, verdict: str, printed: str) -> str:
    command = "" if "-c" in check.arguments else f"$ python {shlex.join(check.arguments)}\n"
    return f"## Part {number}. {check.title}: {verdict}\n\n" + re.sub(r"(?m)^", "    ", command + printed) + "\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=int, choices=(1, 2, 3, 4), action="append", help="adds to the file")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    args, failed = parser.parse_args(), False
    listed = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    has_gpu = bool(listed and listed.startswith(b"GPU"))
    with tempfile.TemporaryDirectory() as scratch, args.output.open("a" if args.part else "w") as report:
        report.write(f"# EnvTrainer {'on a GPU' if has_gpu else 'with no GPU: a rehearsal'}, {time.strftime('%F')}\n\n")
        for number, checks in parts(has_gpu, Path(scratch)).items():
            deadline = time.monotonic() + PART_SECONDS
            for check in checks if number in (args.part or [number]) else ():
                verdict, printed = outcome(check, deadline - time.monotonic())
                print(f"Part {number}. {check.title}: {verdict}", flush=True)
                print(section(number, check, verdict, printed), end="", file=report, flush=True)
                failed |= not verdict.startswith("passed")
    print(f"The report is in {args.output}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
