"""Find probable annotation errors in a dataset from a model's detections."""
