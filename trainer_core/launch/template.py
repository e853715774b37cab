"""Imported first by the process from which CPU ranks are forked."""

import gc
import os
import signal

from trainer_core.launch.signals import STOP_SIGNALS

# It must outlive a signal to the whole job.
for number in STOP_SIGNALS:
    signal.signal(number, signal.SIG_IGN)

# Imports leave next to no garbage, and a rank that searched their objects for some would copy every page.
gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
