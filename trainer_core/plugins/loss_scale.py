"""Dynamic loss scaling. The core updates the scale, so that every engine scales and skips steps in the same way."""

from dataclasses import dataclass

_LARGEST = 2.0**24


@dataclass
class LossScale:
    value: float = 1.0
    window: int | None = None
    """The number of steps without an overflow after which the scale doubles. None outside fp16, where it stays at 1."""
    good_steps: int = 0

    def grow(self) -> None:
        """Count a step without an overflow, and double the scale after `window` of them."""
        if self.window is not None:
            self.good_steps += 1
            if self.good_steps >= self.window:
                self.value, self.good_steps = min(self.value * 2, _LARGEST), 0

    def shrink(self) -> bool:
        """Halve the scale after an overflow. Return False if it was already at its minimum."""
        before = self.value
        self.value, self.good_steps = max(before / 2, 1.0), 0
        return self.value < before
