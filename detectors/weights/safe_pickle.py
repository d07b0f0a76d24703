"""Read PyTorch files without running any code from them."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from detectors.errors import WeightsError

MAX_COMPRESSION_RATIO = 4
# What the official YOLOv5 and YOLOv7 files pickle. None of it is imported.
STUBBED_MODULE_PREFIXES = (
    "models.",
    "yolov5.models.",
    "torch.nn.modules.",
    "numpy.",
    "pathlib.",
    "dill._dill._create_array",
    "builtins.getattr",  # how a fused module's `forward` is pickled
)
# Where dill is installed, YOLOv5 saves with it, and dill names built-in types through this call.
DILL_LOAD_TYPE = "dill._dill._load_type"


class PickleStub:
    """A substitute for a pickled object, which stores its attributes and runs nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open the zip file `path`, rejecting a zip bomb; PyTorch does not compress its members."""
    archive = zipfile.ZipFile(path)
    if (
        sum(member.file_size for member in archive.infolist())
        > MAX_COMPRESSION_RATIO * path.stat().st_size
    ):
        archive.close()
        raise WeightsError(
            f"{path} decompresses to more than {MAX_COMPRESSION_RATIO} times its size; expected an "
            "uncompressed PyTorch archive"
        )
    return archive


def read_torch_file(path: Path) -> Any:
    """Load `path` with `weights_only=True`, with a `PickleStub` for each allowlisted class."""
    try:
        open_archive(path).close()
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        names = [name for name in names if name != DILL_LOAD_TYPE]
        if unknown_names := sorted(
            name for name in names if not name.startswith(STUBBED_MODULE_PREFIXES)
        ):
            raise WeightsError(
                f"{path} needs the Python object {unknown_names[0]}, and such code is never run. "
                "Pass a checkpoint of this package, or an official file that docs/weights.md lists."
            )
        stubs: list[Any] = [
            (type(name.rpartition(".")[2], (PickleStub,), {}), name) for name in names
        ]
        stubs += [PickleStub, (lambda _: PickleStub, DILL_LOAD_TYPE)]
        with torch.serialization.safe_globals(stubs), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except WeightsError:
        raise
    except Exception as error:  # a damaged archive or pickle can raise anything
        raise WeightsError(
            f"{path} is damaged or is not a PyTorch weights file ({type(error).__name__}); if a "
            "copy or download was interrupted, repeat it"
        ) from error
