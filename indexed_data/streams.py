"""Output whose reader has gone, as after `| head` or when `tee` is killed, is no reason to lose long work."""

import os
import re
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A name or a row must not steer the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], with_addresses(text))


def with_addresses(text: str) -> str:
    """With the URL in place of each local copy of it, whose path in the cache ends with that URL."""
    if "/stores/" not in text:
        return text
    from indexed_data.cache import default_cache_dir

    return re.sub(rf"{re.escape(str(default_cache_dir().absolute()))}/stores/(process-\w+/)?\w+/s3/", "s3://", text)


def say(text: object = "", end: str = "\n", flush: bool = False) -> None:
    print(printable(str(text)), end=end, flush=flush)


def tell(line: str) -> None:
    """A line on stderr, if that can still be written."""
    with suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)
    settle_streams()


def settle_streams() -> bool:
    """Sends what no one reads to /dev/null, or Python would fail on it at each new process and at exit.

    Returns whether there was such a stream.
    """
    unread = [stream for stream in (sys.stdout, sys.stderr) if _is_unread(stream)]
    for stream in unread:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
    return bool(unread)


def _is_unread(stream: TextIO) -> bool:
    poller = select.poll()
    try:
        poller.register(stream, select.POLLOUT)
    except (OSError, TypeError, ValueError):  # not a file, as in a notebook
        return False
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
