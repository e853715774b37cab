"""Runs `trainer` commands as forks of one warm process, and kills them between any two writes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.harness.runs import ROOT, Tiny


@contextmanager
def commands():
    """Yields a function that takes a command's words, and returns its exit status and output."""
    server = subprocess.Popen(
        [sys.executable, "-m", __name__], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def run(words, kill_at=None, **variables):
        print(json.dumps([list(map(str, words)), kill_at, dict(os.environ) | variables]), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    with server:
        yield run


def kill_before_write(number):
    """Of renames, removals, and changes to a bucket. A file that is being filled has no name that counts."""
    from trainer_core.stores.bucket import BucketPath

    writes, in_bucket = count(1), any(word.startswith(("s3://", "run_dir=s3://")) for word in sys.argv)

    def write():
        if next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(method):
        def call(self, *given, **named):
            if not self.name.startswith("."):
                write()
            return method(self, *given, **named)

        return call

    for name in ("put", "put_if", "_copy_to", "delete_file"):
        setattr(BucketPath, name, counted(getattr(BucketPath, name)))
    if not in_bucket:
        sys.addaudithook(lambda event, _: write() if event in ("os.rename", "os.remove") else None)


def serve():
    import boto3  # noqa: F401

    from trainer_core.cli import main

    answers = os.fdopen(os.dup(1), "w")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        for stream in (1, 2):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        tiny = Tiny(Path(folder), train={"steps": 1})  # which imports all that a launch needs
        tiny.fit(task="sft", data={"train": str(tiny.folder / "corpus.jsonl")})
        main(["export", str(tiny.run), "--no-check", "--output", f"{folder}/export"])
        sys.stdout.flush()
        for line in sys.stdin:
            words, kill_at, variables = json.loads(line)
            output.write_bytes(b"")
            if not (child := os.fork()):
                run_as_child(main, words, kill_at, variables)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            print(json.dumps([status, output.read_text()]), file=answers, flush=True)


def run_as_child(main, words, kill_at, variables):
    status = 70
    try:
        os.environ.update(variables)
        sys.argv[1:] = words
        kill_before_write(kill_at)
        status = main(words)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    serve()
