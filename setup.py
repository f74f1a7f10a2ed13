"""Builds the C kernel. All other settings are in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("asyncslice/read/kernel")

kernel = Extension(
    "asyncslice.read._kernel",
    sources=sorted(path.as_posix() for path in FOLDER.glob("*.c")),
    depends=sorted(path.as_posix() for path in FOLDER.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=(FOLDER / "compile_flags.txt").read_text().split(),
    libraries=["m"],
    optional=True,  # Without a compiler, the NumPy reference runs in its place.
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
