"""A training run in processes of its own, timed from outside by the lines that it logs."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

ON_GPU = torch.cuda.is_available()


class Contender:
    """`name` is a peer's, or `ours` and any overrides. The run is a long one, and is killed before it saves."""

    def __init__(self, name: str, recipe: dict[str, Any], ranks: int) -> None:
        self._name, self._scratch, self._tokens = name, tempfile.TemporaryDirectory(), []
        folder = Path(self._scratch.name)
        self._counted = "label_tokens" if recipe["task"] == "grpo" and name.startswith("ours") else "tokens"
        file, self._metrics, self._log = folder / "recipe.yaml", folder / "run/metrics.jsonl", folder / "log"
        file.write_text(yaml.safe_dump(recipe | {"run_dir": str(self._metrics.parent)}))
        arguments = ["-m", "benchmarks.peers", name, str(file)]
        if name.startswith("ours"):
            arguments = ["-m", "trainer_core", "launch", str(file), f"--nproc={ranks}", *name.split()[1:]]
        elif ranks > 1:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            arguments = [*torchrun, f"--nproc-per-node={ranks}", *arguments]
        self._used_before, self._started, self._size = _gpu_memory() if ON_GPU else 0, time.perf_counter(), 0
        with self._log.open("w") as output:
            self._process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        self._family = [self._process]

    def warm_up(self, steps: int) -> float:
        """Returns the seconds from the command to the end of the first step."""
        self._reach(1)
        seconds = time.perf_counter() - self._started
        self._family += self._process.children(recursive=True)
        self._reach(steps)
        return seconds

    def turn(self, steps: int) -> float:
        """Tokens a second over the next steps."""
        self._tell("resume")
        started, done = time.perf_counter(), len(self._tokens)
        self._reach(done + steps)
        return (self._tokens[-1] - self._tokens[done - 1]) / (time.perf_counter() - started)

    def pause(self) -> None:
        self._tell("suspend")

    def peak_memory(self) -> int:
        """On a CPU, the sum of every process's peak; on a GPU, what the run has taken of the card."""
        if ON_GPU:
            return _gpu_memory() - self._used_before
        total = 0
        for member in self._family:
            with suppress(OSError, IndexError):
                total += int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
        return total

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._family += self._process.children(recursive=True)
        self._tell("kill")
        self._process.wait()
        self._scratch.cleanup()

    def _reach(self, step: int) -> None:
        while len(self._tokens) < step:
            if self._process.poll() is not None:
                raise ChildProcessError(f"{self._name} ended early:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.005)
            with suppress(FileNotFoundError):
                if (size := self._metrics.stat().st_size) > self._size:
                    lines, self._size = self._metrics.read_text().split("\n")[:-1], size
                    self._tokens += [json.loads(line)[self._counted] for line in lines[len(self._tokens) :]]

    def _tell(self, action: str) -> None:
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                getattr(member, action)()


def _gpu_memory() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return max(map(int, subprocess.check_output(query).split())) << 20
