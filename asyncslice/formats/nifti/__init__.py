"""NIfTI-1 and NIfTI-2, plain or compressed."""
