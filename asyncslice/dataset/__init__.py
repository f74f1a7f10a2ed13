"""Datasets: which slices, and how each becomes a sample."""
