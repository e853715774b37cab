"""A log for each rank. Only rank 0 also writes to the terminal."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.recipe.secrets import text_without_secrets

log = logging.getLogger("envtrainer")
log.propagate = False
log.setLevel(logging.INFO)
log.addHandler(logging.NullHandler())


@contextmanager
def rank_log(folder: Path, rank: int) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    with ExitStack() as cleanup:
        file = cleanup.enter_context((folder / f"rank-{rank}.log").open("a", encoding="utf-8"))
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.addHandler(handler)
        cleanup.callback(log.removeHandler, handler)
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)) if rank else ():
            stream.flush()
            original = os.dup(descriptor)
            os.dup2(file.fileno(), descriptor)
            cleanup.callback(os.close, original)
            cleanup.callback(os.dup2, original, descriptor)
            cleanup.callback(stream.flush)
        log.info("rank %d started as process %d on %s", rank, os.getpid(), socket.gethostname())
        try:
            yield
        except BaseException as error:
            log.error("failed: %s", error, exc_info=not isinstance(error, UserError | RunError))
            raise
        log.info("ended")


def warn(message: str) -> None:
    """Prints `note: MESSAGE` on stderr and writes it to this rank's log, with secrets such as passwords removed.

    Any thread may call it. Only rank 0's notes reach the terminal.
    """
    line = f"note: {text_without_secrets(message)}"
    log.info(line)
    tell(line)
