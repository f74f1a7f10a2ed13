"""Choosing the layout that a folder has."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.accounting import left_out
from asyncslice.discovery.content import Content, ContentClassifier, are_named_alike
from asyncslice.discovery.layouts.acdc import pair_acdc
from asyncslice.discovery.layouts.ambiguity import refusal, suggest
from asyncslice.discovery.layouts.bids import pair_bids
from asyncslice.discovery.layouts.decathlon import (
    pair_decathlon,
    pair_listed_cases,
    pair_split,
)
from asyncslice.discovery.layouts.flat import names_in, pair_by_name, pair_flat_files
from asyncslice.discovery.layouts.folder import AmbiguityError, Folder
from asyncslice.discovery.layouts.patient_folders import (
    is_patient_folder,
    pair_folders,
    pair_image_with_masks,
    pair_patient_folders,
)
from asyncslice.discovery.names import is_image_name, is_label_name, is_role, split_modality
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.walk import Listing
from asyncslice.errors import ConversionError
from asyncslice.formats.names import format_name, stem

_LITS = re.compile(r"(volume|segmentation)-\d+")


def detect_layout(listing: Listing, by_frame: bool, known_roles: Mapping[str, bool]) -> Pairing:
    """Pair the scans below a folder, or refuse if there is more than one sensible way.

    Args:
        by_frame: Whether time frames are to become patients.
        known_roles: By field, whether an existing store has it as a label map.
    """
    if not listing.scans:
        if pairing := pair_listed_cases(listing.root):
            return pairing
        raise _no_scans(listing)
    has_labels = any(known_roles.values())
    keep_roles = bool(known_roles) and not has_labels
    classifier = ContentClassifier(Content.LABELS if has_labels else Content.GRADED)
    folder = Folder(listing, listing.scans, classifier)
    # A DICOM series with its masks among its slices.
    if Path() in listing.scans and (pairing := pair_image_with_masks(folder)):
        return pairing
    folder = replace(folder, files=[path for path in listing.scans if path.parts])
    try:
        pairing = _pair(folder, by_frame, keep_roles)
    except ConversionError:
        if (pairing := _pair_nifti_alone(folder, by_frame, keep_roles)) is None:
            raise
    if pairing.fields == ["image"]:
        _warn_of_empty_labels(listing, pairing)
    _warn_of_modalities(pairing)
    return pairing


def _pair(folder: Folder, by_frame: bool, keep_roles: bool) -> Pairing:
    """Try conventions, then names, then voxels. Under `keep_roles`, a store has only images."""
    root, files = folder.root, folder.files
    if pairing := (
        pair_listed_cases(root)
        or pair_decathlon(root, files)
        or pair_split(root, files)
        or pair_acdc(root, files, by_frame)
        or pair_bids(root, files, folder.classifier)
    ):
        return pairing
    try:
        if pairing := _pair_by_names(root, files):
            return _checked(folder, pairing, keep_roles)
    except AmbiguityError as reason:
        return _pair_by_voxels(folder, str(reason))
    name = files[0].parts[0]
    inner = [path.relative_to(name) for path in files]
    return _pair(replace(folder, files=inner, wrapper=folder.wrapper / name), by_frame, keep_roles)


def _pair_nifti_alone(folder: Folder, by_frame: bool, keep_roles: bool) -> Pairing | None:
    """Pair the NIfTI files, if they are a dataset by themselves beside their originals."""
    nifti = [path for path in folder.files if format_name(path.name) == "nifti"]
    if not 0 < len(nifti) < len(folder.files):
        return None
    try:
        pairing = _pair(replace(folder, files=nifti), by_frame, keep_roles)
    except ConversionError:
        return None
    images = folder.classifier.sample(pairing.files("image")).values()
    return None if any(content.may_be_label for content in images) else pairing


def _checked(folder: Folder, pairing: Pairing, keep_roles: bool) -> Pairing:
    """Check by the voxels that no label map has passed for an image."""
    listing, classifier = folder.listing, folder.classifier
    unlabelled = (name for name in pairing.patients if not pairing.files("label", name))
    images = [path for patient in unlabelled for path in pairing.files("image", patient)]
    unused = [] if "label" in pairing.fields else left_out(pairing, listing)
    found = {} if are_named_alike(pairing.files("image")) else classifier.sample(images)
    masks = [path for path, content in found.items() if content.may_be_label]
    if masks and len(masks) == len(found) and len(images) == len(folder.files):
        if all(content is Content.MASK for content in found.values()):
            pairing.warnings.append(
                f"The scans look like binary masks, such as {masks[0].name}, yet each is the "
                "image of a patient. If they are one patient's classes, convert the folder "
                "that also holds its image."
            )
        return pairing
    found = classifier.sample([listing.root / path for path in unused])
    masks += [path for path, content in found.items() if content.may_be_label]
    if masks and not keep_roles:
        looks = "looks like a label map, but is not named as one"
        if classifier.classify(masks[0]) is Content.GRADED:
            looks = "has whole numbers that rise step by step, as an image or a label map may"
        raise AmbiguityError(f"{masks[0].name} {looks}")
    if masks:
        pairing.warnings.append(
            f"{masks[0]} looks like a label map, but the store has no labels and keeps its "
            "roles. Pass --overwrite to pair the files anew."
        )
    if not pairing.has_complete_patient():
        found_anew = suggest(folder)
        if found_anew and found_anew.has_labels and not found_anew.incomplete:
            raise AmbiguityError("its images and label maps are not named alike")
        # 3D Slicer names a segmentation after itself, not after its image.
        if all(".seg." in path.name for path in pairing.files("label")):
            if one_patient := pair_image_with_masks(folder):
                return one_patient
            _ask_which_segmentation(pairing)
    return pairing


def _pair_by_voxels(folder: Folder, reason: str) -> Pairing:
    """Pair by the voxels where they leave no doubt, and refuse otherwise."""
    suggestion = suggest(folder)
    if suggestion and suggestion.is_certain:
        pairing = suggestion.pairing
        patterns = [word for word in suggestion.arguments if word != "--allow-unlabelled"]
        pairing.layout = "images and label maps, told apart by their voxels"
        pairing.warnings.append(
            f"Label maps were recognised by their voxels, as with {shlex.join(patterns)}. If "
            "that is wrong, describe the source with --field."
        )
        return pairing
    if suggestion is None and (found := pair_image_with_masks(folder)):
        return found
    raise refusal(folder, reason, suggestion)


def _no_scans(listing: Listing) -> ConversionError:
    root = listing.root
    if listing.unreadable:
        return ConversionError(
            f"{root} holds scans only in formats that cannot be read: "
            f"{abridged(listing.unreadable)}. Convert them to NIfTI."
        )
    what = "is a Zarr store" if (root / "zarr.json").exists() else "holds no scans"
    return ConversionError(
        f"{root} {what}. SOURCE comes first, and is a folder of NIfTI, DICOM, NRRD, MetaImage, MGZ "
        "or OME-Zarr scans. Unpack any archives."
    )


def _ask_which_segmentation(pairing: Pairing) -> None:
    """Fail an image with several segmentations, which may be versions or readers."""
    images, labels = pairing.files("image"), pairing.files("label")
    if len(images) != 1 or len(labels) < 2:
        return
    root = pairing.root
    for patient in pairing.patients:
        for label in pairing.files("label", patient):
            words = [
                f"--field={name}={{patient}}/{path.relative_to(root).as_posix()}"
                for name, path in (("image", images[0]), ("label", label))
            ]
            pairing.failures[patient] = (
                f"{label} is one of {len(labels)} segmentations beside {images[0].name}. To use "
                f"this one, convert the folder above with {shlex.join(words)}"
            )


def _warn_of_empty_labels(listing: Listing, pairing: Pairing) -> None:
    """Warn of an empty folder of labels, which would pass for a dataset without any."""
    empty = next((path for path in listing.empty if is_label_name(path.name)), None)
    if empty is not None:
        pairing.warnings.append(
            f"There is no label field, since {listing.root / empty} has no scans that can be read. "
            "Fetch the label maps, and run this again."
        )


def _warn_of_modalities(pairing: Pairing) -> None:
    """Warn of ids such as CT and PET, or p1_t1 and p1_t2, which are one person's scans."""
    people = defaultdict(list)
    for patient in pairing.patients:
        person, modality = split_modality(patient)
        if modality:
            people[person].append(patient)
    if ids := next((ids for ids in people.values() if len(ids) > 1), None):
        pairing.warnings.append(
            f"The patients {abridged(ids)} look like one person's modalities. To make them "
            "fields of one patient, use --field."
        )


def _pair_by_names(root: Path, files: list[Path]) -> Pairing | None:
    """Pair by the names of files and folders. Return None if the folder only holds another."""
    folders = sorted({path.parts[0] for path in files if len(path.parts) > 1})
    loose = [path for path in files if len(path.parts) == 1]
    if is_patient_folder(root.name, files) and _names_its_patient(root, files):
        return pair_folders(root, {Path(): files}, "one patient's folder")
    if not folders:
        return pair_flat_files(root, files)

    # A folder whose name ends in a number, as ct_001 does, is a patient's.
    unnumbered = [name for name in folders if not name[-1].isdigit()]
    images = list(filter(is_image_name, unnumbered))
    labels = list(filter(is_label_name, unnumbered))
    if len(images) == len(labels) == 1:
        pairing = Pairing(root, f"images in {images[0]}/ and label maps in {labels[0]}/")
        return pair_by_name(pairing, names_in(images[0], files), names_in(labels[0], files))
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
    """Tell one patient's ct.nii and seg.nii from a folder that just has a scan named ct.nii."""
    return len(files) > 1 and any(
        is_label_name(path.parts[0]) or path.name.startswith(root.name) for path in files
    )
