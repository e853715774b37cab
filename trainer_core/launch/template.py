"""Imported first by the process from which CPU ranks are forked. It must outlive a signal to the whole job."""

import signal

from trainer_core.launch.signals import STOP_SIGNALS

for number in STOP_SIGNALS:
    signal.signal(number, signal.SIG_IGN)
