"""`Plan`: the resolved config of a run, which is printed and saved as `config.yaml`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from detectors.config.compose import escape_interpolations, to_container
from detectors.io.urls import get_url_scheme
from detectors.sanitizing import redact_url

CONFIG_FILE = "config.yaml"


@dataclass(frozen=True, repr=False)
class Plan:
    """The resolved config of a run. Its fields are the config keys of `detectors train`.

    A `DictConfig` field is a read-only node with the arguments of one constructor or function.

    Attributes:
        model: the network's class and all of its arguments, including fitted anchors.
        task: None for `pretrain`, as is `max_detections`.
        workers: "auto" is resolved in each process, from its free CPUs and its device.
        cache_gb: "auto" is resolved in each process, from its free memory.
        overrides: the overrides that the user passed, in command-line syntax.
        automatic: the keys that were resolved from the hardware or the validation split, and are
            resolved again on resume.
    """

    model: DictConfig
    weights: str | None
    cfg: str | None
    names: str | None
    keep_classes: bool | Literal["auto"] | None
    unlabeled: str | Sequence[str] | None
    teacher: str | None
    task: DictConfig | None
    dataset: DictConfig
    image_size: int | Sequence[int]
    multi_scale: Sequence[int] | None
    stretch: bool
    tile: int | None
    augmentation: DictConfig
    flip: float
    sampling: Literal["rare", "uniform"]
    batch_size: int
    optimizer: DictConfig
    recipe: DictConfig
    freeze: str | Sequence[str] | None
    patience: int | None
    max_detections: int | None
    seed: int
    trainer: DictConfig
    logger: DictConfig
    workers: int | Literal["auto"]
    cache_gb: float | Literal["auto"]
    output: str
    resume: str | None
    overrides: Sequence[str]
    automatic: Sequence[str]

    @classmethod
    def from_config(cls, config: DictConfig) -> "Plan":
        """Freeze a resolved `config`, with the credentials in its URLs redacted."""
        values = to_container(config)
        for key in ("weights", "cfg", "names"):
            if get_url_scheme(values.get(key)):
                values[key] = redact_url(values[key])
        resolved = OmegaConf.create(escape_interpolations(values), flags={"readonly": True})
        return cls(**{field.name: resolved.get(field.name) for field in fields(cls)})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain dicts, lists and scalars."""
        return {field.name: to_container(getattr(self, field.name)) for field in fields(self)}

    def save(self, directory: Path) -> None:
        """Write `config.yaml` into `directory`."""
        config = OmegaConf.create(escape_interpolations(self.to_dict()))
        OmegaConf.save(config, directory / CONFIG_FILE)

    def __repr__(self) -> str:
        trainer, optimizer = self.trainer, self.recipe.optimizer
        size = self.image_size
        height, width = size if isinstance(size, Sequence) else (size, size)
        tiles = f" from tiles of {self.tile}" if self.tile else ""
        learning_rate = f", learning rate {optimizer.lr}" if "lr" in optimizer else ""
        epochs = f"{trainer.max_epochs} epoch{'s' if trainer.max_epochs != 1 else ''}"
        transforms = [
            *self.augmentation.get("per_image", []),
            *self.augmentation.get("per_batch", []),
        ]
        names = [_get_target_class_name(node) for node in transforms if node.get("p") != 0]
        return (
            f"Plan: {epochs}, batch size {self.batch_size}, {width} x {height} pixels{tiles}, "
            f"seed {self.seed}\n"
            f"  {_get_target_class_name(optimizer)}{learning_rate}; {trainer.precision} on "
            f"{trainer.accelerator}\n"
            f"  augmentation: {', '.join(names) or 'none'}"
        )


def _get_target_class_name(node: DictConfig) -> str:
    return node._target_.rpartition(".")[2]
