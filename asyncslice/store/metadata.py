"""The content of each zarr.json, as zarr-python writes it.

zarr-python is imported on first use, since only the converter needs it.
"""

from typing import Any

from asyncslice.store.codec import DELTA_NAME
from asyncslice.store.store import GROUP_KEY


def encode_group(attributes: dict[str, Any]) -> bytes:
    """The metadata of a group."""
    import zarr

    files: dict[str, Any] = {}
    zarr.create_group(files, attributes=attributes, zarr_format=3)
    return bytes(files[GROUP_KEY].to_bytes())


def encode_array(**arguments: Any) -> bytes:
    """The metadata of the array that `zarr.create_array` makes from these arguments."""
    import zarr
    from zarr.registry import register_codec

    from asyncslice.store.zarr_codec import DeltaCodec

    # A checkout that is not installed has no entry point to do this.
    register_codec(DELTA_NAME, DeltaCodec)
    files: dict[str, Any] = {}
    zarr.create_array(files, fill_value=0, filters=None, zarr_format=3, **arguments)
    return bytes(files[GROUP_KEY].to_bytes())
