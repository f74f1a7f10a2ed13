"""Choosing the layout that a folder has."""

from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.nifti.cases import Pairing
from asyncslice.nifti.layouts.ambiguity import ambiguous
from asyncslice.nifti.layouts.decathlon import pair_decathlon
from asyncslice.nifti.layouts.flat import pair_flat_files, pair_role_folders
from asyncslice.nifti.layouts.patient_folders import (
    is_patient_folder,
    pair_one_patient,
    pair_patient_folders,
)
from asyncslice.nifti.names import is_image_name, is_label_name, is_role, list_scans


def detect_layout(root: Path) -> Pairing:
    """Pair the files below a folder, or refuse if there is more than one sensible way."""
    files = list_scans(root)
    if not files:
        what = "is a Zarr store" if (root / "zarr.json").exists() else "holds no NIfTI files"
        raise ConversionError(
            f"{root} {what}. SOURCE comes first, and is a folder of .nii, .nii.gz or .hdr and .img "
            "files. Unpack archives, and convert DICOM with a tool such as dcm2niix."
        )
    return _detect(root, files)


def _detect(root: Path, files: list[Path]) -> Pairing:
    folders = sorted({path.parts[0] for path in files if len(path.parts) > 1})
    loose = [path for path in files if len(path.parts) == 1]
    if any(name.lower() == "imagestr" for name in folders):
        return pair_decathlon(root, files)
    if root.name.lower() in ("imagestr", "imagests") and not folders:
        return pair_decathlon(root.parent, [root.name / path for path in files], root.name)
    if is_patient_folder(root.name, files) and _names_its_patient(root, files):
        return pair_one_patient(root, files)
    if not folders:
        return pair_flat_files(root, files)

    images = [name for name in folders if is_image_name(name) and not _is_numbered(name)]
    labels = [name for name in folders if is_label_name(name) and not _is_numbered(name)]
    if len(images) == 1 and len(labels) == 1:
        return pair_role_folders(root, files, images[0], labels[0])
    if loose:
        raise ambiguous(root, files, f"it has scans both in folders and beside them ({loose[0]})")
    if len(folders) == 1:
        # Archives often unpack into one more folder.
        inner = [path.relative_to(folders[0]) for path in files]
        if is_role(folders[0]) or not is_patient_folder(folders[0], inner):
            return _detect(root / folders[0], inner)
    elif labels or any(map(is_role, folders)):
        reason = f"its folders ({', '.join(folders[:6])}) are not one of images and one of labels"
        raise ambiguous(root, files, reason)
    return pair_patient_folders(root, files)


def _names_its_patient(root: Path, files: list[Path]) -> bool:
    """Tells one patient's ct.nii and seg.nii from a folder that just has a scan named ct.nii."""
    return len(files) > 1 and any(
        is_label_name(path.parts[0]) or path.name.startswith(root.name) for path in files
    )


def _is_numbered(name: str) -> bool:
    """Folders such as ct_001 are patients, whatever else their names say."""
    return name[-1].isdigit()
