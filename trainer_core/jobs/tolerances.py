"""How far two layouts may differ in 20 steps of a small model, unless the run is exact."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    loss: float
    """The largest absolute difference in the loss."""
    grad_norm: float
    """The largest relative difference in the gradient norm."""


TOLERANCES = {"fp32": Tolerance(1e-5, 1e-4), "fp16": Tolerance(5e-3, 5e-2), "bf16": Tolerance(3e-2, 5e-2)}
