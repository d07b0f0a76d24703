"""Export models to ONNX, OpenVINO, ncnn and `torch.export`, and run the exported files."""
