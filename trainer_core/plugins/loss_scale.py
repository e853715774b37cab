"""Dynamic loss scaling. The core moves the scale, so that every engine skips and scales alike."""

from dataclasses import dataclass

_LARGEST = 2.0**24


@dataclass
class LossScale:
    value: float = 1.0
    window: int | None = None
    """Good steps after which the scale doubles; None outside fp16, where it stays at 1."""
    good_steps: int = 0

    def grow(self) -> None:
        """After a good step."""
        if self.window is not None:
            self.good_steps += 1
            if self.good_steps >= self.window:
                self.value, self.good_steps = min(self.value * 2, _LARGEST), 0

    def shrink(self) -> bool:
        """After an overflow. False if there is no lower scale to try."""
        before = self.value
        self.value, self.good_steps = max(before / 2, 1.0), 0
        return self.value < before
