"""Files that turn up under a scan's name."""

from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.formats.stream import COPY_AGAIN

# Where the signature stands, and what to tell the user.
_SIGNATURES = [
    (0, b"version https://git-lfs", "a Git LFS pointer, not the scan. Run `git lfs pull`."),
    (0, b"/annex/objects", "a git-annex pointer, not the scan. Run `datalad get` on it."),
    (0, b"\x1f\x8b", "compressed twice, or under a plain name. Unpack it once with gunzip."),
    (0, b"\x28\xb5\x2f\xfd", "compressed with Zstandard. Unpack it with unzstd."),
    (0, b"PK\x03\x04", "a ZIP archive. Unpack it first."),
    (257, b"ustar", "a tar archive. Unpack it first."),
    (0, b"<", f"a web page, probably of a failed download. {COPY_AGAIN}"),
    (128, b"DICM", "a DICOM file. Give it the extension .dcm, or none."),
    (0, b"NRRD", "an NRRD file. Give it the extension .nrrd."),
    (0, b"ObjectType", "a MetaImage file. Give it the extension .mha."),
    (344, b"n+1\0", "a NIfTI file. Give it the extension .nii."),
]


def not_a(kind: str, path: Path, start: bytes) -> ConversionError:
    """The error for a file that begins with `start`, and so is not `kind`, as in "an MGZ"."""
    if not start:
        return ConversionError(f"{path} is empty. {COPY_AGAIN}")
    for offset, signature, description in _SIGNATURES:
        if start.startswith(signature, offset):
            return ConversionError(f"{path} is {description}")
    return ConversionError(
        f"{path} is not {kind} file: it begins with {start[:8]!r}. Leave it out, or save the scan "
        "in a format that can be read."
    )
