"""The optimizer, the learning rate schedule and the EMA of the weights."""

from detectors.optim.ema import ModelEMA
from detectors.optim.muon import Muon
from detectors.optim.schedule import Schedule

__all__ = ["ModelEMA", "Muon", "Schedule"]
