"""Choosing the layout that a folder has."""

import re
from pathlib import Path

from asyncslice.discovery.cases import Pairing
from asyncslice.discovery.layouts.acdc import is_acdc, pair_acdc
from asyncslice.discovery.layouts.ambiguity import AmbiguityError, refusal
from asyncslice.discovery.layouts.decathlon import is_split_folder, pair_decathlon, pair_split
from asyncslice.discovery.layouts.flat import pair_flat_files, pair_role_folders
from asyncslice.discovery.layouts.patient_folders import (
    is_patient_folder,
    pair_one_patient,
    pair_patient_folders,
)
from asyncslice.discovery.names import (
    is_image_name,
    is_label_name,
    is_other_format,
    is_role,
    list_scans,
)
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.names import stem

_LITS = re.compile(r"(volume|segmentation)-\d+")


def detect_layout(root: Path) -> Pairing:
    """Pair the files below a folder, or refuse if there is more than one sensible way."""
    files = list_scans(root)
    if not files:
        what = "is a Zarr store" if (root / "zarr.json").exists() else "holds no NIfTI files"
        raise ConversionError(
            f"{root} {what}. SOURCE comes first, and is a folder of .nii, .nii.gz or .hdr and .img "
            "files. Unpack archives, and convert DICOM with a tool such as dcm2niix."
        )
    pairing = _detect(root, Path(), files)
    if not any(is_label_name(path.as_posix()) for path in files):
        _note_unread_labels(root, pairing)
    return pairing


def _note_unread_labels(root: Path, pairing: Pairing) -> None:
    """An empty folder of labels, or labels in NRRD, must not pass for a dataset without any."""
    for path in sorted([*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*")]):
        if is_label_name(path.name) and (is_other_format(path.name) or path.is_dir()):
            pairing.notes.append(
                f"There is no label field, since {path} has no NIfTI data. Fetch the label maps, "
                "or convert them to NIfTI, and run this again."
            )
            return


def _detect(source: Path, wrapper: Path, files: list[Path]) -> Pairing:
    try:
        pairing = _pair(source / wrapper, files)
    except AmbiguityError as reason:
        raise refusal(source, wrapper, files, str(reason)) from None
    inner = files[0].parts[0]
    return pairing or _detect(source, wrapper / inner, [path.relative_to(inner) for path in files])


def _pair(root: Path, files: list[Path]) -> Pairing | None:
    """None if the folder only wraps another, as archives often do."""
    folders = sorted({path.parts[0] for path in files if len(path.parts) > 1})
    loose = [path for path in files if len(path.parts) == 1]
    if any(name.lower() == "imagestr" for name in folders):
        return pair_decathlon(root, files)
    if is_split_folder(root.name) and not folders:
        return pair_split(root, files)
    if is_acdc(files):
        return pair_acdc(root, files)
    if is_patient_folder(root.name, files) and _names_its_patient(root, files):
        return pair_one_patient(root, files)
    if not folders:
        return pair_flat_files(root, files)

    images = [name for name in folders if is_image_name(name) and not _is_numbered(name)]
    labels = [name for name in folders if is_label_name(name) and not _is_numbered(name)]
    if len(images) == 1 and len(labels) == 1:
        return pair_role_folders(root, files, images[0], labels[0])
    if all(_LITS.fullmatch(stem(path.name)) for path in files):
        # LiTS comes in batches, whose folders mean nothing.
        return pair_flat_files(root, files)
    if loose:
        raise AmbiguityError(f"it has scans both in folders and beside them ({loose[0]})")
    if len(folders) == 1:
        inner = [path.relative_to(folders[0]) for path in files]
        if is_role(folders[0]) or not is_patient_folder(folders[0], inner):
            return None
    elif labels or any(map(is_role, folders)):
        reason = f"its folders ({', '.join(folders[:6])}) are not one of images and one of labels"
        raise AmbiguityError(reason)
    return pair_patient_folders(root, files)


def _names_its_patient(root: Path, files: list[Path]) -> bool:
    """Tells one patient's ct.nii and seg.nii from a folder that just has a scan named ct.nii."""
    return len(files) > 1 and any(
        is_label_name(path.parts[0]) or path.name.startswith(root.name) for path in files
    )


def _is_numbered(name: str) -> bool:
    """Folders such as ct_001 are patients, whatever else their names say."""
    return name[-1].isdigit()
