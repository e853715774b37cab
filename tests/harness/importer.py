"""A plugin with a thread that never stops importing, as a tracker's or a user's may at any moment."""

import importlib
import sys
import threading
from itertools import count
from types import ModuleType

from trainer_core import hookimpl


def keep_importing():
    for number in count():
        sys.modules[f"passing_{number}"] = ModuleType("passing")
        sys.modules.pop(f"passing_{number - 1 - number % 2 * 200}", None)
        if number % 1000 == 0:
            sys.modules.pop("colorsys", None)
            importlib.import_module("colorsys")
            for name in [name for name in sys.modules.copy() if name.startswith("passing_")]:
                sys.modules.pop(name, None)


@hookimpl
def trainer_model_built():
    if not any(thread.name == "importer" for thread in threading.enumerate()):
        sys.setswitchinterval(1e-5)
        threading.Thread(target=keep_importing, name="importer", daemon=True).start()
