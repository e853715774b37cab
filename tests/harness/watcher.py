"""A plugin that reads every weight and gradient before each update, and adds a penalty if TEST_PENALTY is set."""

import os
from dataclasses import asdict

from trainer_core import hookimpl


@hookimpl
def trainer_before_backward(loss, tensors):
    tensors.weight(tensors.names[0])
    return loss * float(os.environ["TEST_PENALTY"]) if "TEST_PENALTY" in os.environ else None


@hookimpl
def trainer_before_update(tensors):
    found = {(kind, name): getattr(tensors, kind)(name) for kind in ("weight", "gradient") for name in tensors.names}
    return {f"{kind}/{name}/{key}": value for (kind, name), one in found.items() for key, value in asdict(one).items()}
