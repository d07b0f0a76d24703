"""Defaults that depend on the number of epochs. This module does not import torch."""

SHORT_RUN_EPOCHS, LONG_RUN_EPOCHS = 25, 50


def interpolate_by_epochs(short: float, long: float, epochs: int | None) -> float:
    """Interpolate linearly from `short` at 25 epochs to `long` at 50; `long` if unknown."""
    if not isinstance(epochs, int) or epochs < 0:  # Lightning's -1 means no limit
        return long
    fraction = (epochs - SHORT_RUN_EPOCHS) / (LONG_RUN_EPOCHS - SHORT_RUN_EPOCHS)
    return round(short + (long - short) * min(max(fraction, 0), 1), 3)
