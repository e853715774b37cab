"""One launch at a time. The system drops the lock when its holder dies, so a dead run never blocks."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_core.errors import UserError
from trainer_core.stores.addresses import address_of, is_address, key_of
from trainer_core.stores.lease import is_held

FILE = ".lock"
_PATIENCE = 2.0  # for the ranks of a launcher that has just been killed


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / FILE).open("a+b", buffering=0) as file:
        deadline = time.monotonic() + _PATIENCE
        while not _take(file.fileno(), folder):
            if time.monotonic() > deadline:
                holder = os.pread(file.fileno(), 200, 0).decode(errors="replace")
                raise UserError(f"the run in {folder} is live ({holder}); stop it first, or choose another run_dir")
            time.sleep(0.1)
        try:
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may still hold the file open


def is_live(folder: Path) -> bool:
    if is_address(address := address_of(folder)):
        return is_held(key_of(address))
    try:
        with (folder / FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _take(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(f"the file system of {folder} has no locks; mount it with flock, or move run_dir") from None
        return False
    return True
