"""Select the device and the precision, and query the available memory."""

import warnings
from pathlib import Path
from typing import Literal

import psutil
import torch

from detectors.errors import ConfigError, validate_choice

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
PRECISIONS: dict[str, Precision] = {
    "32": "32-true",
    "bf16": "bf16-mixed",
    "16": "16-mixed",
    "32-true": "32-true",
    "bf16-mixed": "bf16-mixed",
    "16-mixed": "16-mixed",
}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device `name`; for "auto", a CUDA device if there is one, and else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"device {name!r} is not available; try device=cpu. {reason}") from error


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # ATEN_CPU_CAPABILITY can restrict PyTorch to fewer instructions than the CPU supports.
    uses_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and torch.cpu._is_avx512_bf16_supported()


def choose_precision(device: torch.device, name: str | int = "auto") -> Precision:
    """Return Lightning's name for the precision `name`; for "auto", the fastest on `device`."""
    validate_choice("precision", str(name), ["auto", *PRECISIONS])
    if name != "auto":
        return PRECISIONS[str(name)]
    if has_bfloat16(device):
        return "bf16-mixed"
    return "16-mixed" if device.type == "cuda" else "32-true"


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within its container's limit."""
    available = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup versions 2 and 1
        limit_file = Path("/sys/fs/cgroup", name)
        if limit_file.is_file() and (limit := limit_file.read_text().strip()).isdigit():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return max(available, 0)


def get_memory_budget(device: torch.device) -> int:
    """Return the bytes that a run may use on `device`, including swap on a CPU."""
    if device.type == "cuda":  # from the total, so that all ranks compute the same value
        return int(0.9 * torch.cuda.get_device_properties(device).total_memory)
    with warnings.catch_warnings(action="ignore"):  # some containers hide the swap's statistics
        return get_available_memory() + psutil.swap_memory().free
