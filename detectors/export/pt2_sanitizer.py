"""Sanitize a `.pt2` archive, so that loading it executes no code from it.

`torch.export.load` unpickles some members, evaluates some strings, and writes others into Python
source. It therefore receives a copy that contains only raw tensors and a graph of tensor operators.
"""

import io
import json
import re
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from detectors.errors import WeightsError
from detectors.weights.safe_pickle import open_archive

JSON_MEMBER_PATTERN = re.compile(
    r"models/model\.json|data/(weights|constants)/model_\1_config\.json"
)
RAW_MEMBER_PATTERN = re.compile(
    r"data/weights/weight_\d+|data/constants/tensor_\d+|extra/\w+|archive_(format|version)|"
    r"byteorder|\.data/(version|serialization_id)"
)
EXAMPLE_INPUTS_MEMBER = "data/sample_inputs/model.pt"
CLEARED_FIELDS: dict[str, object] = {"metadata": {}, "guards_code": []}
NAME_PATTERN = r"(?!__|.*\.__)[\w.-]*"  # excludes dunder attributes
TREE_SPEC_PATTERN = (
    r'(?:[\[\]{}:, \d]|null|"(?:type|context|children_spec|null|\[\]|builtins\.(?:tuple|dict))")*'
)
SYMBOL_PATTERN = r"Symbol\('[a-z]+\d+'(?:, [a-z_]+=(?:True|False))*\)"
SYMPY_FUNCTION_PATTERN = (
    "Add|Mul|Pow|Integer|Rational|FloorDiv|CeilDiv|CleanDiv|Mod|PythonMod|Min|Max|And|Or|Not|"
    "Equality|Unequality|GreaterThan|LessThan|StrictGreaterThan|StrictLessThan"
)
# The allowed string values by JSON key. Other keys use `NAME_PATTERN`.
STRING_PATTERNS_BY_KEY = {
    "as_string": r"\w*|Runtime assertion failed for expression [\w <>=+*/(),-]+ on node '\w+'",
    "expr_str": rf"(?:{SYMBOL_PATTERN}|(?:{SYMPY_FUNCTION_PATTERN})\(|true|false|[-\d, )])+",
    "in_spec": TREE_SPEC_PATTERN,
    "out_spec": TREE_SPEC_PATTERN,
    "path_name": r"(weight|tensor)_\d+",
    "torch_version": r"[\w.+]+",
}
KEY_PATTERN = rf"{NAME_PATTERN}|[su\d +*-]+"  # range constraints are keyed by size expression
SCALAR_OPERATOR_PATTERN = re.compile(
    r"_operator\.(add|sub|mul|floordiv|truediv|mod|neg|and_|or_|eq|ne|[gl][et]|getitem)|"
    r"torch\.sym_(min|max|not|int|float)|math\.trunc|"
    r"torch\.ops\.higher_order\.wrap_with_(set_grad_enabled|autocast)"
)
TENSOR_OPERATOR_PATTERN = re.compile(r"torch\.ops\.(aten|torchvision)\.(?!from_file)(\w+)\.(\w+)")


def sanitize_archive(path: Path) -> io.BytesIO:
    """Return a safe in-memory copy of the archive at `path`, or raise `WeightsError`."""
    import_module("torchvision")  # registers its operators
    copy = io.BytesIO()
    with open_archive(path) as source, zipfile.ZipFile(copy, "w") as target:
        for member in source.namelist():
            name, content = member.partition("/")[2], source.read(member)
            if JSON_MEMBER_PATTERN.fullmatch(name):
                content = json.dumps(_sanitize_json(json.loads(content), "", path)).encode()
            elif name == EXAMPLE_INPUTS_MEMBER:
                content = b""
            elif not RAW_MEMBER_PATTERN.fullmatch(name):
                raise _make_unsafe_archive_error(path, name)
            target.writestr(f"model/{name}", content)
    copy.seek(0)
    return copy


def _sanitize_json(node: Any, key: str, path: Path) -> Any:
    """Return `node`, the value of `key`, without `CLEARED_FIELDS`; raise on disallowed content."""
    if key in CLEARED_FIELDS:
        return CLEARED_FIELDS[key]
    if (key == "use_pickle" and node) or key == "as_operator":
        raise _make_unsafe_archive_error(path, key)
    if isinstance(node, dict):
        if invalid_keys := [name for name in node if not re.fullmatch(KEY_PATTERN, name)]:
            raise _make_unsafe_archive_error(path, invalid_keys[0])
        return {name: _sanitize_json(item, name, path) for name, item in node.items()}
    if isinstance(node, list):
        return [_sanitize_json(item, key, path) for item in node]
    if isinstance(node, str) and not (
        _is_allowed_operator(node)
        if key == "target"
        else re.fullmatch(STRING_PATTERNS_BY_KEY.get(key, NAME_PATTERN), node)
    ):
        raise _make_unsafe_archive_error(path, node)
    return node


def _is_allowed_operator(target: str) -> bool:
    if parts := TENSOR_OPERATOR_PATTERN.fullmatch(target):
        # TorchScript-only operators, which can write files, are not in the dispatcher.
        name = f"{parts[1]}::{parts[2]}.{parts[3]}".removesuffix(".default")
        return torch._C._dispatch_has_kernel(name)
    return bool(SCALAR_OPERATOR_PATTERN.fullmatch(target))


def _make_unsafe_archive_error(path: Path, content: str) -> WeightsError:
    return WeightsError(
        f"{path} contains {content!r:.60}, which is not in the allowlist and was not executed; "
        "expected only tensors and tensor operators, as written by `detectors export`"
    )
