from collections.abc import Callable

from asyncslice.grid import Array
from asyncslice.read.plan import Codec, Plan

def execute(
    plan: Plan,
    progress: memoryview | None,
    decompress: Callable[[bytes], bytes | None],
    bypass_cache: bool,
    /,
) -> tuple[int, int, int, int, int]: ...
def mark_chunks(plan: Plan, /) -> object: ...
def encode(pixels: Array, codec: Codec, /) -> bytes: ...
def select(vector: bool, /) -> str: ...
