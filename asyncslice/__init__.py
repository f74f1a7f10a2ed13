"""Fast, exact and reproducible 2D slices of 3D medical scans for PyTorch."""
