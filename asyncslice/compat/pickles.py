"""Amending what cloudpickle does."""

from types import CodeType
from typing import Any

import cloudpickle

_NO_FILE = "<dynamic-code>"


def reduce_code(code: CodeType) -> Any:
    """As cloudpickle would, but with the file name that it blanks, which tracebacks need."""
    make, parts = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return make, tuple(
        code.co_filename if isinstance(part, str) and part == _NO_FILE else part for part in parts
    )
