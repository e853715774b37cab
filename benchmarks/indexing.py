"""`trainer index` beside the bare `tokenizers` library, `datasets.map` and datatrove, on the same corpus and cores.

    python benchmarks/indexing.py --megabytes 500

The bare figure counts only the time inside `encode_batch_fast`. The others are whole commands, start-up included.
They take turns of a second, with the others stopped, so that all meet the same load from the rest of the machine.
The corpus is the source of Python's standard library, cut at random into documents of about 4 kB.
"""

import argparse
import json
import math
import os
import random
import resource
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

TURN_SECONDS = 1


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float  # of all its processes together
    tokens: int


def write_corpus(path: Path, megabytes: float) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    sources = sorted(source for source in library.rglob("*.py") if "site-packages" not in source.parts)
    text = "".join(source.read_text("utf-8", "ignore") for source in sources)
    dice = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            start = dice.randrange(len(text))
            if document := text[start : start + int(dice.lognormvariate(7.8, 1))].strip():
                file.write(json.dumps({"text": document}, ensure_ascii=False).encode() + b"\n")


def bare(corpus: str, tokenizer_file: str, workers: str, scratch: str) -> dict[str, Any]:
    os.environ["RAYON_NUM_THREADS"] = workers
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    totals: dict[str, Any] = {"spans": [], "cpu_seconds": 0.0, "tokens": 0}
    with Path(corpus).open("rb") as file:
        while texts := [json.loads(line)["text"] for line in islice(file, 1000)]:
            started, cpu_started = time.monotonic(), time.process_time()
            encoded = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            totals["spans"].append((started, time.monotonic()))
            totals["cpu_seconds"] += time.process_time() - cpu_started
            totals["tokens"] += sum(map(len, encoded)) + len(texts)
    return totals


def mapped(corpus: str, tokenizer_file: str, workers: str, scratch: str) -> dict[str, Any]:
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    import datasets
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)

    def encode(batch: dict[str, list[str]]) -> dict[str, list]:
        ids = [[*row.ids, 0] for row in tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)]
        return {"ids": ids, "length": [len(row) for row in ids]}

    rows = datasets.Dataset.from_json(corpus, cache_dir=scratch)
    rows = rows.map(encode, batched=True, num_proc=int(workers), remove_columns=["text"])
    return {"tokens": int(rows.data["length"].to_numpy().sum())}


def datatrove(corpus: str, tokenizer_file: str, workers: str, scratch: str) -> dict[str, Any]:
    """Its tasks cannot share a file, so one task tokenises with all the threads. Shuffling is off, as it is for us."""
    os.environ.update(RAYON_NUM_THREADS=workers, HF_HUB_OFFLINE="1")
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = JsonlReader(str(Path(corpus).parent), glob_pattern=Path(corpus).name, recursive=False)
    writer = DocumentTokenizer(f"{scratch}/out", tokenizer_file, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([reader, writer], logging_dir=f"{scratch}/logs").run()
    return {"tokens": sum(file.stat().st_size for file in Path(scratch, "out").glob("*.ds")) // 2}


class Contender:
    """A command that runs only during its turns."""

    def __init__(self, command: list[object], scratch: Path) -> None:
        self.command, self.scratch = list(map(str, command)), scratch
        self.process: Any = None
        self.turns: list[tuple[float, float]] = []
        self.peak = 0
        self.result: Run | None = None

    def take_turn(self) -> None:
        import psutil

        cpu_before, started = _children_cpu(), time.monotonic()
        if self.process is None:
            self.scratch.mkdir()
            self.process = psutil.Popen(self.command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.signal(signal.SIGCONT)
        try:
            printed, complaints = self.process.communicate(timeout=TURN_SECONDS)
        except subprocess.TimeoutExpired:
            self.signal(signal.SIGSTOP)
            self.turns.append((started, time.monotonic()))
            with suppress(psutil.Error):
                self.peak = max(self.peak, sum(member.memory_info().rss for member in self.family()))
            return
        self.turns.append((started, time.monotonic()))
        if self.process.returncode:
            sys.exit(complaints)
        described = (json.loads(file.read_text()) for file in self.scratch.rglob("*.description.json"))
        told = json.loads(printed) if printed.startswith("{") else {"tokens": sum(one["tokens"] for one in described)}
        spans = told.get("spans", [(0, math.inf)])
        seconds = sum(max(0, min(end, stop) - max(begin, start)) for begin, end in self.turns for start, stop in spans)
        cpu_seconds = told.get("cpu_seconds", _children_cpu() - cpu_before)
        self.result = Run(seconds, cpu_seconds, self.peak / 1e6, told["tokens"])

    def family(self) -> Iterator[Any]:
        yield self.process
        yield from self.process.children(recursive=True)

    def signal(self, number: int) -> None:
        import psutil

        if self.process is not None and self.process.returncode is None:
            for member in self.family():
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(number)


def race(contenders: dict[str, Contender]) -> dict[str, Run]:
    try:
        while running := [contender for contender in contenders.values() if contender.result is None]:
            for contender in running:
                contender.take_turn()
    finally:
        for contender in contenders.values():
            contender.signal(signal.SIGCONT)
            contender.signal(signal.SIGTERM)
    return {name: contender.result for name, contender in contenders.items() if contender.result}


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    from indexed_data.indexing.workers import usable_cores
    from indexed_data.tokenizer import load_tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--datasets-python", default=sys.executable, help="an interpreter that has `datasets`")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        corpus, tenth = folder / "corpus.jsonl", folder / "tenth.jsonl"
        write_corpus(corpus, args.megabytes)
        write_corpus(tenth, args.megabytes / 10)
        load_tokenizer(args.tokenizer).save(folder / "tokenizer")

        def peer(python: str, name: str) -> Contender:
            arguments = [corpus, folder / "tokenizer" / "tokenizer.json", args.workers, folder / name]
            return Contender([python, __file__, name, *arguments], folder / name)

        def ours(source: Path, is_sharded: bool) -> Contender:
            scratch = folder / f"{source.stem}-{is_sharded}"
            flags = [f"--output={scratch}/out/", "--shard-tokens=20M"] if is_sharded else [f"--output={scratch}/out"]
            flags += [f"--tokenizer={args.tokenizer}", f"--workers={args.workers}"]
            return Contender([sys.executable, "-m", "trainer_core", "index", source, *flags], scratch)

        runs = race(
            {
                "tokenizers, bare": peer(sys.executable, "bare"),
                "trainer index": ours(corpus, False),
                "the same, in shards": ours(corpus, True),
                "shards, a tenth": ours(tenth, True),
                "datatrove": peer(sys.executable, "datatrove"),
                "datasets.map": peer(args.datasets_python, "mapped"),
            }
        )

    base = runs["tokenizers, bare"]
    if any(run.tokens != base.tokens for name, run in runs.items() if "tenth" not in name):
        sys.exit(f"The token counts differ: {runs}")
    print(f"{args.megabytes:g} MB, {base.tokens:,.0f} tokens, {args.tokenizer}, {args.workers} workers")
    print(f"{'':24}{'seconds':>9}{'rate/bare':>11}{'CPU s':>9}{'by CPU':>8}{'peak MB':>9}")
    for name, run in runs.items():
        work = run.tokens / base.tokens
        rate, cpu_rate = work * base.seconds / run.seconds, work * base.cpu_seconds / run.cpu_seconds
        print(f"{name:24}{run.seconds:9.1f}{rate:11.2f}{run.cpu_seconds:9.1f}{cpu_rate:8.2f}{run.peak_megabytes:9.0f}")


if __name__ == "__main__":
    PEERS = {"bare": bare, "mapped": mapped, "datatrove": datatrove}
    if sys.argv[1:] and sys.argv[1] in PEERS:
        print(json.dumps(PEERS[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
