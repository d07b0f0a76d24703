"""A fast path whose conditions stop matching would slow every run without failing any result."""

import sys
from unittest import mock

import pytest
import torch

import detectors
from detectors.inference.onednn import PackedConv, has_onednn
from detectors.inference.sparse_head import SparseHead
from detectors.kernels.cpu.batch_norm import FusedBatchNormCPU
from detectors.kernels.cpu.winograd import WinogradConv


@pytest.mark.skipif(sys.platform != "linux" or not has_onednn(), reason="needs Linux on x86")
def test_a_default_run_calls_each_cpu_fast_path(shapes_directory, tmp_path, monkeypatch):
    # The minimum exceeds the calls of the path's own verification, which compares it once.
    paths = {
        (FusedBatchNormCPU, "backward"): 57,  # the Conv layers of YOLOv5n
        (WinogradConv, "backward"): 2 * (torch.backends.cpu.get_cpu_capability() == "AVX2"),
        (PackedConv, "run_fused"): 4 * 57,
        (SparseHead, "compute_sparse_rows"): 4,
    }
    spies = {
        path: mock.create_autospec(getattr(*path), side_effect=getattr(*path)) for path in paths
    }
    for path, spy in spies.items():
        monkeypatch.setattr(*path, spy)
    overrides = {"trainer.precision": 32, "trainer.limit_train_batches": 1, "logger": "none"}
    detectors.train(
        data=shapes_directory,
        epochs=1,
        image_size=128,
        device="cpu",
        output=tmp_path,
        overrides=overrides,
    )
    assert not {path: x.call_count for path, x in spies.items() if x.call_count < paths[path]}
