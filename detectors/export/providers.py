"""Select the ONNX Runtime execution providers for a `device`."""

import re
from pathlib import Path
from typing import Any

from detectors.errors import ConfigError

CPU_DEVICES = "auto", "cpu"
GPU_DEVICE_PATTERN = re.compile(r"(cuda|tensorrt)(?::(\d+))?")
CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"


def create_session(runtime: Any, path: Path, options: Any, device: str) -> Any:
    """Return an `InferenceSession` of the module `runtime` for the model `path` on `device`.

    Raises:
        ConfigError: If the provider of `device` is missing or fails to load. ONNX Runtime itself
            would fall back to the CPU.
    """
    if device in CPU_DEVICES:
        return runtime.InferenceSession(str(path), options, providers=[CPU_PROVIDER])
    if not (match := GPU_DEVICE_PATTERN.fullmatch(device)):
        raise ConfigError(
            f"device must be cpu, cuda[:INDEX] or tensorrt[:INDEX] for an ONNX model; got {device}"
        )
    # TensorRT leaves the operators that it lacks to CUDA.
    names = [CUDA_PROVIDER] if match[1] == "cuda" else [TENSORRT_PROVIDER, CUDA_PROVIDER]
    if names[0] not in runtime.get_available_providers():
        raise ConfigError(
            f"device={device} needs {names[0]}, which is in the package onnxruntime-gpu; run: "
            "pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )
    runtime.preload_dlls()  # finds the CUDA and cuDNN libraries of pip's nvidia packages
    providers = [(name, {"device_id": int(match[2] or 0)}) for name in names]
    session = runtime.InferenceSession(str(path), options, providers=[*providers, CPU_PROVIDER])
    if names[0] not in session.get_providers():
        libraries = "CUDA and cuDNN" if match[1] == "cuda" else "CUDA, cuDNN and TensorRT"
        raise ConfigError(
            f"device={device}: {names[0]} failed to load. It needs that GPU, and the versions of "
            f"{libraries} that onnxruntime-gpu {runtime.__version__} was built for."
        )
    session.disable_fallback()
    return session
