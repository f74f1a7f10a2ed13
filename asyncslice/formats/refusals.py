"""The errors that every format's reader has for a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asyncslice.errors import ConversionError

_COPY_AGAIN = "Download or copy it again."
# What turns up under a scan's name: where its signature stands, and what to tell the user.
_SIGNATURES = [
    (0, b"version https://git-lfs", "a Git LFS pointer, not the scan. Run `git lfs pull`."),
    (0, b"/annex/objects", "a git-annex pointer, not the scan. Run `datalad get` on it."),
    (0, b"\x1f\x8b", "compressed twice, or under a plain name. Unpack it once with gunzip."),
    (0, b"\x28\xb5\x2f\xfd", "compressed with Zstandard. Unpack it with unzstd."),
    (0, b"PK\x03\x04", "a ZIP archive. Unpack it first."),
    (257, b"ustar", "a tar archive. Unpack it first."),
    (0, b"<", f"a web page, probably of a failed download. {_COPY_AGAIN}"),
    (128, b"DICM", "a DICOM file. Give it the extension .dcm, or none."),
    (0, b"NRRD", "an NRRD file. Give it the extension .nrrd."),
    (0, b"ObjectType", "a MetaImage file. Give it the extension .mha."),
    (344, b"n+1\0", "a NIfTI file. Give it the extension .nii."),
]


def not_a(kind: str, path: Path, start: bytes) -> ConversionError:
    """The error for a file that begins with `start`, and so is not `kind`, as in "an MGZ"."""
    if not start:
        return damaged(path, "is empty")
    for offset, signature, description in _SIGNATURES:
        if start.startswith(signature, offset):
            return ConversionError(f"{path} is {description}")
    return ConversionError(
        f"{path} is not {kind} file: it begins with {start[:8]!r}. Leave it out, or save the scan "
        "in a format that can be read."
    )


def damaged(path: Path, problem: str) -> ConversionError:
    """The error for a file that went wrong on its way. `problem` begins with a verb."""
    return ConversionError(f"{path} {problem}. {_COPY_AGAIN}")


def cut_in_header(path: Path) -> ConversionError:
    """The error for a file that ends before its voxels begin."""
    return damaged(path, "is truncated: it ends within its header")


def too_short(path: Path, needed: int, held: int, unit: str = "") -> ConversionError:
    """The error for a file with fewer bytes of voxels than its header claims."""
    sizes = f"the header claims {needed:,} bytes, but the file holds only {held:,}{unit}"
    return damaged(path, f"is truncated, or its header is wrong: {sizes}")


def complex_data(path: Path) -> ConversionError:
    """The error for complex voxels."""
    return ConversionError(
        f"{path} holds complex data. Save its magnitude, or its real and imaginary parts as "
        "channels."
    )


def invalid_header(path: Path, cause: object) -> ConversionError:
    """The error for a header that is whole, but breaks its format's rules."""
    return ConversionError(
        f"{path} has an invalid header ({cause}). Save it again with the tool that made it."
    )


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame a file's header for any error within, since parsers raise errors of many types."""
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise invalid_header(path, cause) from error
