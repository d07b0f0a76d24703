"""A CPU mock of CUDA graph capture."""

import torch

from detectors.kernels.fallback import iter_tensors


def mock_graph_capture(monkeypatch, module, failure_mode=None):
    """Replace `module.capture_graph`. As in a graph, each replay overwrites the same tensors.

    Args:
        failure_mode: "capture" raises at once, "later" raises at the third replay, "stale" replays
            nothing, and "wrong" negates the last half of the outputs.
    """

    def capture_graph(function, device, pool=None):
        if failure_mode == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        if function.__name__ == "_update_parameters":  # it has no output, and must not run yet
            return function, None
        output, replays = function(), []

        def replay():
            replays.append(1)
            if failure_mode == "later" and len(replays) > 2:
                raise RuntimeError("device-side assert triggered")
            if failure_mode == "stale":
                return
            pairs = list(zip(iter_tensors(output), iter_tensors(function()), strict=True))
            for index, (static, value) in enumerate(pairs):
                static.copy_(
                    -value if failure_mode == "wrong" and index >= len(pairs) // 2 else value
                )

        return replay, output

    monkeypatch.setattr(module, "capture_graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
