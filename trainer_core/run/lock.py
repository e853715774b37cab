"""One job at a time in a run folder.

A job takes a file lock, which the system drops when its holder dies. A bucket has no such locks, and a frozen node of
an elastic job would keep one, so in those cases the job holds a lease instead.
"""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_core.errors import UserError
from trainer_core.stores import StorePath
from trainer_core.stores.lease import is_held, live_run

FILE = ".lock"
_PATIENCE = 2.0  # for the ranks of a launcher that has just been killed


@contextmanager
def locked(folder: Path, has_lease: bool = False) -> Iterator[None]:
    """With `has_lease`, the lock keeps out only the jobs that take no lease."""
    with (folder / FILE).open("a+b", buffering=0) as file:
        deadline = time.monotonic() + _PATIENCE
        while not _take(file.fileno(), fcntl.LOCK_SH if has_lease else fcntl.LOCK_EX, folder):
            if time.monotonic() > deadline:
                raise live_run(folder, os.pread(file.fileno(), 200, 0).decode(errors="replace"))
            time.sleep(0.1)
        try:
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may still hold the file open


def is_live(folder: StorePath) -> bool:
    if folder.is_local:
        try:
            with (folder / FILE).path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return is_held(folder)


def _take(descriptor: int, kind: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(f"the file system of {folder} has no locks; mount it with flock, or move run_dir") from None
        return False
    return True
