"""Optional accelerators. Each replaces PyTorch code, and is compared with it on first use."""
