"""The learning rate schedule."""

from collections.abc import Sequence
from dataclasses import dataclass

from detectors.errors import validate_int, validate_range


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, a plateau, and a linear decay to zero.

    Attributes:
        decay_share: the fraction of the run that the decay takes.
        drops: fractions of the run at which the learning rate is divided by 10.
    """

    warmup_steps: int = 15
    decay_share: float = 0.6
    drops: Sequence[float] = ()

    def __post_init__(self) -> None:
        validate_int("schedule.warmup_steps", self.warmup_steps, minimum=0)
        validate_range("schedule.decay_share", self.decay_share, 0, 1)
        for fraction in self.drops:
            validate_range("each of schedule.drops", fraction, 0, 1)

    def compute_lr_factor(self, step: int, total_steps: float) -> float:
        """Return the factor on the learning rate at `step` of `total_steps`."""
        progress = step / total_steps
        warmup = min((step + 1) / (self.warmup_steps + 1), 1)
        decay = min(max(1 - progress, 0) / self.decay_share, 1) if self.decay_share else 1
        return warmup * decay * 0.1 ** sum(progress >= drop for drop in self.drops)
