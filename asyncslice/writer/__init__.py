"""Predictions back to NIfTI files that lie where their sources do."""
