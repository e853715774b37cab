"""A signal only sets a flag. The ranks agree on it at the end of a step, and save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@dataclass
class StopFlag:
    signal: int = 0


@contextmanager
def catching_signals(*, at_terminal: bool, enabled: bool = True) -> Iterator[StopFlag]:
    """Record stop signals in a flag. With `at_terminal`, a second Ctrl-C raises KeyboardInterrupt."""
    flag = StopFlag()

    def handle(number: int, _frame: object) -> None:
        if at_terminal and flag.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if at_terminal and not flag.signal:
            text = f"\n{signal.Signals(number).name}: saving at the end of this step. Ctrl-C quits without saving.\n"
            with suppress(OSError):
                os.write(2, text.encode())
        flag.signal = flag.signal or number

    on_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    caught = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
    earlier = {number: signal.signal(number, handle) for number in caught if enabled and on_main_thread}
    try:
        yield flag
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
