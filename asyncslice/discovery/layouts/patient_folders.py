"""A folder per patient, as in BraTS, KiTS and TotalSegmentator."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from asyncslice.discovery.content import Content
from asyncslice.discovery.layouts.flat import mark_groups
from asyncslice.discovery.layouts.folder import AmbiguityError, Folder
from asyncslice.discovery.names import (
    is_label_name,
    is_role,
    is_split_name,
    may_be_label_name,
    split_modality,
    stem_with_role,
    without_id,
)
from asyncslice.discovery.pairing import Pairing
from asyncslice.errors import ConversionError
from asyncslice.formats.names import stem

# KiTS21 has each rater's masks and three ways to merge them. Its challenge used this one.
_MAJORITY_VOTE = "aggregated_MAJ_seg"


@dataclass
class _Contents:
    """One patient's files, each with its role: its name without the id."""

    images: dict[Path, str] = field(default_factory=dict)
    labels: dict[Path, str] = field(default_factory=dict)
    masks: dict[Path, str] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)


def is_patient_folder(name: str, files: list[Path]) -> bool:
    """Tell whether a folder's files are named by roles, such as ct or seg, and no other id."""
    roles = [without_id(stem_with_role(path.name), name) for path in files if len(path.parts) == 1]
    if _MAJORITY_VOTE in roles:
        return True
    return bool(roles) and all(is_role(role) or not role for role in roles)


def pair_image_with_masks(folder: Folder) -> Pairing | None:
    """Pair one patient, if by their voxels the files are an image and its labels."""
    root, classifier = folder.root, folder.classifier
    images: list[Path] = []
    masks: list[Path] = []
    for path in folder.files:
        content = classifier.classify(root / path)
        is_mask = content.may_be_label if may_be_label_name(path.name) else content.is_label
        (masks if is_mask or content is Content.EMPTY else images).append(path)
        if len(images) > 1:
            return None
    is_merged = len(masks) > 1
    if not (images and masks) or (
        is_merged and any(classifier.classify(root / path).has_several_classes for path in masks)
    ):
        return None
    pairing = Pairing(
        root, "one patient's folder" + (", with a mask per class" if is_merged else "")
    )
    pairing.expect("image", "an image")
    pairing.expect("label", "a label map")
    pairing.add(root.name, "image", images[0])
    for path in masks:
        if is_merged:
            pairing.add_mask(root.name, "label", path, stem(path.name))
        else:
            pairing.add(root.name, "label", path)
    pairing.warnings.append(
        f"By their voxels, the scans in {root} are one patient: {(root / images[0]).name} is the "
        "image, and the others make its label. If that is wrong, list them in a CSV manifest."
    )
    return pairing


def pair_patient_folders(root: Path, files: list[Path]) -> Pairing:
    """Pair a folder per patient. Folders may be grouped, as in BraTS's HGG and LGG."""
    folders = _grouped_folders(files) or _by_folder(files, 1)
    pairing = pair_folders(root, folders, "a folder per patient")
    if _ids_are_in_file_names(folders):
        raise AmbiguityError("either its folders or its files could be the patients")
    # In VerSe one group holds the images and another the label maps of the same patients.
    if len({folder.name for folder in folders}) == len(folders):
        mark_groups(pairing, {folder.name: folder for folder in folders})
    return pairing


def _grouped_folders(files: list[Path]) -> dict[Path, list[Path]] | None:
    """Return the patients' folders, if they lie in groups."""
    if any(len(path.parts) < 3 for path in files):
        return None
    parents = _by_folder(files, -1)
    if all(
        not is_role(folder.name) and any(path.name.startswith(folder.name) for path in paths)
        for folder, paths in parents.items()
    ):
        return parents
    # Without ids in the files' names, only training/ and the like tell groups from sessions.
    folders = _by_folder(files, 2)
    if len({folder.name for folder in folders}) == len(folders) and all(
        is_split_name(folder.parts[0])
        and not is_role(folder.name)
        and is_patient_folder(folder.name, [path.relative_to(folder) for path in paths])
        for folder, paths in folders.items()
    ):
        return folders
    return None


def _by_folder(files: list[Path], depth: int) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for path in files:
        folders[Path(*path.parts[:depth])].append(path)
    return folders


def _ids_are_in_file_names(folders: dict[Path, list[Path]]) -> bool:
    """Tell whether files name the patients and folders do not, as in train/a and test/b."""
    if any(letter.isdigit() for folder in folders for letter in folder.name):
        return False
    roles = {
        role
        for folder, files in folders.items()
        for role in _sort_files(folder, folder.name, files).images.values()
    }
    return len({split_modality(role).patient for role in roles if role and not is_role(role)}) > 1


def pair_folders(root: Path, folders: dict[Path, list[Path]], layout: str) -> Pairing:
    """Make a patient of each folder's files, by the roles in their names."""
    patients = [
        ((root / folder).name, _sort_files(folder, (root / folder).name, paths))
        for folder, paths in folders.items()
    ]
    contents = [content for _, content in patients]
    roles = [set(content.images.values()) for content in contents]
    has_channels = max(map(len, roles)) > 1
    has_labels = any(content.labels for content in contents)
    has_masks = any(content.masks for content in contents)
    others = [path for content in contents for path in content.others]
    if not any(roles) and not others:
        raise ConversionError(
            f"{root} holds only label maps. Fetch the images too, which some datasets, such as "
            "KiTS, leave to a download script. To convert label maps alone, name them with --field."
        )
    if not any(roles):
        raise AmbiguityError("no image lies directly in a patient's folder")
    if has_channels and not all(map(_are_modalities, roles)):
        unclear = next(own for own in contents if not _are_modalities(set(own.images.values())))
        names = ", ".join(path.as_posix() for path in list(unclear.images)[:3])
        raise AmbiguityError(f"the roles of scans such as {names} are unclear")
    if (has_labels and has_masks) or any(len(set(own.labels.values())) > 1 for own in contents):
        raise AmbiguityError("a patient has more than one label map")
    channels = sorted({split_modality(role).suffix for found in roles for role in found})
    for path in others:
        if split_modality(stem(path.name)).suffix not in ("", *channels):
            raise AmbiguityError(f"{path.as_posix()} is in a subfolder, but may be a channel")

    pairing = Pairing(root, layout + (", with a mask per class" if has_masks else ""))
    if has_channels:
        pairing.channel_names["image"] = channels
    for channel in channels if has_channels else [""]:
        what = f"a {channel} scan" if has_channels else "a scan"
        pairing.expect("image", f"{what} in the folder {{patient}}", channel)
    if has_labels or has_masks:
        pairing.expect(
            "label", f"{'masks' if has_masks else 'a label map'} in the folder {{patient}}"
        )
    # The 1 of rib_left_1 is not patient 1's id, unless every mask's name has its patient's.
    has_ids = all(
        stem(path.name) != role for content in contents for path, role in content.masks.items()
    )
    for patient, content in patients:
        for path, role in content.images.items():
            pairing.add(patient, "image", path, split_modality(role).suffix if has_channels else "")
        for path in content.labels:
            pairing.add(patient, "label", path)
        for path, role in content.masks.items():
            pairing.add_mask(patient, "label", path, role if has_ids else stem(path.name))
    return pairing


def _sort_files(folder: Path, patient: str, files: list[Path]) -> _Contents:
    contents = _Contents()
    for path in files:
        parts = path.parts[len(folder.parts) :]
        role = without_id(stem_with_role(path.name), patient)
        if len(parts) == 1:
            (contents.labels if is_label_name(role) else contents.images)[path] = role
        elif len(parts) == 2 and is_label_name(parts[0]):
            contents.masks[path] = without_id(stem(path.name), patient)
        else:
            contents.others.append(path)
    if _MAJORITY_VOTE in contents.labels.values():
        contents.labels = {
            path: role for path, role in contents.labels.items() if role == _MAJORITY_VOTE
        }
        contents.masks, contents.others = {}, []
    # A lone label/p1.nii or masks/seg.nii names no class, so it is a whole label map.
    if len(contents.masks) == 1 and all(
        is_role(role) or not role for role in contents.masks.values()
    ):
        contents.labels |= contents.masks
        contents.masks = {}
    return contents


def _are_modalities(roles: set[str]) -> bool:
    """Tell whether each name ends in a modality, after one and the same beginning."""
    split = [split_modality(role) for role in roles]
    return all(kind for _, kind in split) and len({beginning for beginning, _ in split}) <= 1
