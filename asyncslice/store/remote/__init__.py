"""Stores behind URLs. Nothing here imports obstore before the first request."""
