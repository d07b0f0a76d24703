"""The HTTP server of `detectors serve`."""
