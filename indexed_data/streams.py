"""Terminal output that survives a closed pipe, as after `| head`, so that a long job is not lost to one."""

import os
import re
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_urls: dict[str, str] = {}


def printable(text: str) -> str:
    """Return `text` with its control characters escaped, so that a file name or a data row is safe to print.

    Newlines and tabs are kept. The path of a cached copy of a file in a bucket is replaced with the file's URL.
    """
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], with_urls(text))


def show_as(copy: str, url: str) -> None:
    """Record that the local paths which begin with `copy` are copies of the files whose URLs begin with `url`."""
    _urls[copy] = url


def with_urls(text: str) -> str:
    for copy, url in list(_urls.items()):
        text = text.replace(copy, url)
    return text


def say(text: object = "", end: str = "\n", flush: bool = False) -> None:
    print(printable(str(text)), end=end, flush=flush)


def tell(line: str) -> None:
    """Print a line to stderr, and ignore the error if stderr is closed."""
    with suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)
    settle_streams()


def settle_streams() -> bool:
    """Redirect stdout or stderr to /dev/null if its pipe is closed, or Python would fail at each fork and at exit.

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
