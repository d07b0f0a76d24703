"""Write and open the files of each export format, with the optional runtime that it needs."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from detectors.errors import DetectorsError, WeightsError
from detectors.export.providers import create_session
from detectors.files import read_text
from detectors.kernels.fallback import FastPath, get_constant_key
from detectors.system import get_cpu_count

if TYPE_CHECKING:
    from torch.export import ExportedProgram


METADATA_KEY = "detectors"
SCORE_TOLERANCE = 0.1  # reordering int8 arithmetic can change a score by almost this much
RunGraphFn = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]  # graph inputs to graph outputs


def import_extra(module: str, extra: str) -> Any:
    """Import `module` with telemetry disabled. If it is missing, the error names `extra`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # OpenVINO sends telemetry on import, unless this module is unavailable.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return import_module(module)
    except ImportError as error:
        raise DetectorsError(
            f"{error.name or module} is not installed; in a checkout of this project, run: "
            f'pip install ".[{extra}]"'
        ) from error


def get_metadata_path(path: Path) -> Path:
    """Return the JSON sidecar path of a model; OpenCV and ncnn cannot read embedded metadata."""
    return path.with_name(f"{path.name}.json")


def _get_thread_count() -> int:
    """Return `OMP_NUM_THREADS`, or else the physical cores, limited to the available CPUs."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    requested_count = int(value) if value.isdecimal() else psutil.cpu_count(logical=False)
    return min(requested_count or get_cpu_count(), get_cpu_count())


def write_torch(program: ExportedProgram, path: Path, metadata: str) -> None:
    """Save `program` as a `.pt2` archive with the JSON string `metadata`."""
    import torch

    program.example_inputs = None
    torch.export.save(program, path, extra_files={METADATA_KEY: metadata})


def open_torch(path: Path) -> tuple[RunGraphFn, str]:
    """Load a sanitized copy of a `.pt2` archive; return its run function and metadata."""
    import torch

    from detectors.export.pt2_sanitizer import sanitize_archive

    extra_files = {METADATA_KEY: ""}
    module = torch.export.load(sanitize_archive(path), extra_files=extra_files).module()

    @torch.no_grad()
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in module(*map(torch.from_numpy, inputs))]

    return run, extra_files[METADATA_KEY]


def write_onnx(model: Any, path: Path, metadata: str) -> None:
    """Save the ONNX `model` with the JSON string `metadata`."""
    model.metadata_props.add(key=METADATA_KEY, value=metadata)
    path.write_bytes(model.SerializeToString())


def open_onnx(path: Path, device: str = "cpu") -> tuple[RunGraphFn, str]:
    """Create an ONNX Runtime session on `device`; return its run function and metadata."""
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, _get_thread_count()
    # Spinning threads would occupy the cores that decoding and NMS need between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = create_session(runtime, path, options, device)
    names = [entry.name for entry in session.get_inputs()]

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return run, session.get_modelmeta().custom_metadata_map[METADATA_KEY]


def write_openvino(model: Any, path: Path, metadata: str, *, half: bool) -> None:
    """Convert the ONNX `model` to OpenVINO IR, with float16 weights if `half`."""
    openvino = import_extra("openvino", "openvino")
    converted = openvino.Core().read_model(model.SerializeToString())
    converted.set_rt_info(metadata, [METADATA_KEY])
    openvino.save_model(converted, path, compress_to_fp16=half)


def open_openvino(path: Path) -> tuple[RunGraphFn, str]:
    """Compile an OpenVINO model for the CPU; return its run function and metadata.

    Dynamic shapes cost a small network a quarter of its latency, and a camera has one frame size.
    The model is therefore also compiled with the static shape of its first input.
    """
    core = import_extra("openvino", "openvino").Core()
    model = core.read_model(path)
    metadata = model.get_rt_info([METADATA_KEY]).astype(str)
    run_dynamic = _compile_openvino(core, model)
    if not model.inputs[0].partial_shape.is_dynamic or len(model.inputs) > 1:
        return run_dynamic, metadata
    runners_by_shape: dict[tuple[int, ...], RunGraphFn] = {}

    def run_specialized(inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if not runners_by_shape:
            static_model = model.clone()
            static_model.reshape(list(inputs[0].shape))
            runners_by_shape[inputs[0].shape] = _compile_openvino(core, static_model)
        return runners_by_shape.get(inputs[0].shape, run_dynamic)(inputs)

    def compare_outputs(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
        """Compare each class's top score, since rounding decides which rows pass the threshold."""
        return bool(abs(actual[-1].max(1) - expected[-1].max(1)).max() < SCORE_TOLERANCE)

    fast_path = FastPath(
        "Static-shape compilation",
        run_specialized,
        run_dynamic,
        compare_fn=compare_outputs,
        cache_key_fn=get_constant_key,
    )
    return fast_path, metadata


def _compile_openvino(core: Any, model: Any) -> RunGraphFn:
    # By default, OpenVINO would also decode boxes in bfloat16, with errors of several pixels.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": _get_thread_count()}
    request = core.compile_model(model, "CPU", options).create_infer_request()
    lock = threading.Lock()  # an infer request is not thread-safe

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with lock:
            outputs = request.infer(list(inputs), share_inputs=True)
        return list(outputs.to_tuple())

    return run


def write_ncnn(model: Any, path: Path, *, half: bool) -> None:
    """Convert the ONNX `model` to ncnn with pnnx, with float16 weights if `half`."""
    work_directory = path.with_name("pnnx")
    work_directory.mkdir()
    (work_directory / "model.onnx").write_bytes(model.SerializeToString())
    command = [import_extra("pnnx", "ncnn").EXEC_PATH, "model.onnx", f"fp16={int(half)}"]
    process = subprocess.run(
        command, cwd=work_directory, capture_output=True, text=True, errors="replace"
    )
    unsupported_ops = [
        line.split()[1] for line in process.stderr.splitlines() if line.startswith("ignore ")
    ]
    if process.returncode or unsupported_ops:
        reason = (
            f"unsupported operator {unsupported_ops[0]}"
            if unsupported_ops
            else process.stderr.strip()[-160:]
        )
        raise WeightsError(f"this model cannot be converted to ncnn ({reason}); try format=onnx")
    for file in (path, path.with_suffix(".bin")):
        (work_directory / file.name).rename(file)


def open_ncnn(path: Path) -> tuple[RunGraphFn, str]:
    """Load an ncnn model; return its run function and the metadata from its sidecar file."""
    ncnn = import_extra("ncnn", "ncnn")
    metadata = read_text(get_metadata_path(path))
    net = ncnn.Net()
    net.opt.num_threads = _get_thread_count()
    # ncnn defaults to half precision where the CPU supports it, which would round the boxes.
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise ValueError(f"ncnn cannot load it together with {path.with_suffix('.bin').name}")

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(inputs[0][0]).clone())
            results = [extractor.extract(name) for name in ("out0", "out1")]
        if any(status for status, _ in results):
            raise WeightsError(f"ncnn could not run {path}")
        return [np.array(output)[None] for _, output in results]

    return run, metadata


OPENERS_BY_SUFFIX: dict[str, Callable[[Path], tuple[RunGraphFn, str]]] = {
    ".onnx": open_onnx,
    ".xml": open_openvino,
    ".param": open_ncnn,
    ".pt2": open_torch,
}
