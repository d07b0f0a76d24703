"""A `.pt2` cannot run code, though `torch.export.load` would let it."""

import io
import zipfile

import pytest
import torch

from detectors.errors import WeightsError
from detectors.export.pt2_sanitizer import sanitize_archive
from tests.weights.test_checkpoint import RunsCode
from tests.weights.test_corrupt_weights import rewrite_archive

CODE = "__import__('os').mkdir('PROOF')"


@pytest.fixture(scope="module")
def valid_archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("pt2") / "model.pt2"
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(3, 2),), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return path


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_program(file):
    return torch.export.load(file).module()(torch.ones(5, 2))


def test_pickled_example_inputs_are_dropped(valid_archive, tmp_path):
    torch.save(RunsCode("PROOF"), payload := io.BytesIO())
    path = tmp_path / "a.pt2"
    rewrite_archive(
        valid_archive, path, lambda name, x: payload.getvalue() if "sample_inputs" in name else x
    )
    assert run_program(sanitize_archive(path)).equal(run_program(valid_archive))
    assert not (tmp_path / "PROOF").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"expr_str": "', f'"expr_str": "{CODE} or '),
        ("torch.ops.aten.linear.default", "torch.os.mkdir"),
        ("torch.ops.aten.linear.default", "torch.ops.aten.save.default"),
        ('"use_pickle": false', '"use_pickle": true'),
        ('"forward_arg_names": ["', f'"forward_arg_names": ["x={CODE},'),
        ('"parameter_name": "', f'"parameter_name": "{CODE}'),
        ("builtins.dict", "collections.defaultdict"),
    ],
)
def test_code_in_the_graph_is_rejected(valid_archive, tmp_path, old, new):
    rewrite_archive(
        valid_archive, tmp_path / "a.pt2", lambda _, x: x.replace(old.encode(), new.encode())
    )
    with pytest.raises(WeightsError, match="not in the allowlist"):
        sanitize_archive(tmp_path / "a.pt2")


def test_compiled_library_is_rejected(valid_archive, tmp_path):
    (tmp_path / "a.pt2").write_bytes(valid_archive.read_bytes())
    with zipfile.ZipFile(tmp_path / "a.pt2", "a") as archive:
        archive.writestr("model/data/aotinductor/model/model.so", b"")
    with pytest.raises(WeightsError, match="aotinductor"):
        sanitize_archive(tmp_path / "a.pt2")
