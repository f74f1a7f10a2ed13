"""BIDS: sub-01/ses-1/anat/sub-01_ses-1_T1w.nii.gz, with label maps under derivatives/."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from asyncslice.discovery.content import ContentClassifier
from asyncslice.discovery.names import may_be_label_name
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.patterns import SESSIONS_NOTE
from asyncslice.errors import ConversionError
from asyncslice.formats.names import stem
from asyncslice.formats.readers import inspect

_PATH = re.compile(
    r"(?:(?:derivatives/(?:(?P<pipeline>[^/]+)/)??)(?P<derived>)|rawdata/)?"
    r"(?P<subject>sub-[^/_]+)/(?:(?P<session>ses-[^/_]+)/)?(?:(?P<datatype>[a-z]+)/)?"
    r"(?P=subject)(?:_(?P<named_session>ses-[^/_]+))?_(?P<kind>[^/]+)"
)
# Time series and field maps are no further contrasts of an anatomical scan.
_SIDE_DATATYPES = ("func", "fmap", "perf")
# Scans that differ in one of these show different things, whatever their suffix.
_CONTRAST_ENTITIES = ("trc", "ce", "echo", "flip", "inv", "mt", "part")
_NATIVE_SPACES = ("", "orig", "native", "individual", "T1w")


@dataclass(frozen=True)
class _File:
    """A scan's path, taken apart. `kind` is what follows the subject and session in its name."""

    path: Path
    subject: str
    session: str | None
    datatype: str | None
    pipeline: str | None
    kind: str

    @property
    def patient(self) -> str:
        return f"{self.subject}_{self.session}" if self.session else self.subject

    @property
    def suffix(self) -> str:
        return self.kind.rpartition("_")[2]

    @property
    def is_label(self) -> bool:
        return may_be_label_name(self.suffix)

    @property
    def contrast(self) -> str:
        """The suffix after the entities that change what the scan shows, as in ce-gad_T1w."""
        words = [f"{name}-{value}" for name in _CONTRAST_ENTITIES if (value := self.entity(name))]
        # A scan without `part` is a magnitude image.
        return "_".join([*(word for word in words if word != "part-mag"), self.suffix])

    def entity(self, name: str) -> str:
        match = re.search(rf"(?:^|_){name}-([^_]+)", self.kind)
        return match[1] if match else ""

    def without(self, *names: str) -> str:
        return "_".join(
            word for word in self.kind.split("_") if word.partition("-")[0] not in names
        )


def pair_bids(root: Path, files: list[Path], classifier: ContentClassifier) -> Pairing | None:
    """Pair a BIDS dataset. A session is a patient, with its modalities as channels."""
    parsed = _parse(files)
    has_raw = any(file.datatype and file.pipeline is None for file in parsed)
    if not has_raw or not (len(files) > 1 or (root / "dataset_description.json").exists()):
        return None
    pairing = Pairing(root, "BIDS")
    raw = [file for file in parsed if file.pipeline is None and not file.is_label]
    raw = [file for file in raw if file.suffix not in ("defacemask", "probseg")]
    if not raw:
        raise ConversionError(f"{root} holds only label maps. Fetch the images too.")
    _add_images(pairing, raw)
    spaces = {*_NATIVE_SPACES, *(file.entity("space") for file in raw)}
    labels = [file for file in parsed if file.is_label and file.entity("space") in spaces]
    _add_labels(pairing, labels, classifier)
    has_sessions = any(file.session for file in raw)
    for file in raw:
        sessions = {"session": file.session} if has_sessions else {}
        pairing.attributes[file.patient] = {"subject": file.subject, **sessions}
    if len(pairing.attributes) > len({file.subject for file in raw}):
        pairing.notes.append(SESSIONS_NOTE)
    return pairing


def _parse(files: list[Path]) -> list[_File]:
    matches = ((path, _PATH.fullmatch(stem(path.as_posix()))) for path in files)
    return [
        _File(
            path,
            match["subject"],
            match["session"] or match["named_session"],
            match["datatype"],
            None if match["derived"] is None else match["pipeline"] or "",
            match["kind"],
        )
        for path, match in matches
        if match
    ]


def _add_images(pairing: Pairing, raw: list[_File]) -> None:
    # One scan may be there in several formats.
    distinct = {stem(file.path.as_posix()): file for file in raw}
    # Entities such as acq- name a channel only where a patient has several scans of one suffix.
    uses = Counter((file.patient, file.suffix) for file in distinct.values())
    repeated = {suffix for (_, suffix), count in uses.items() if count > 1}
    channels = defaultdict(list)
    for file in raw:
        channels[file.without("run") if file.suffix in repeated else file.contrast].append(file)
    volumes = {name: files for name, files in channels.items() if _is_volume(pairing, files[0])}
    counts = {
        name: len({file.patient for file in files}) for name, files in (volumes or channels).items()
    }
    most = max(counts.values())

    def order(name: str) -> tuple[str, str]:
        suffix = channels[name][0].suffix
        return (name if suffix in repeated else suffix).lower(), name

    names = sorted((name for name in counts if counts[name] > most / 2), key=order)
    pairing.channel_names["image"] = names
    for name in names:
        pairing.expect("image", f"{{patient}}_{name}", name)
        for file in channels[name]:
            pairing.add(file.patient, "image", file.path, name)
        scans = {stem(file.path.as_posix()): file.patient for file in channels[name]}
        for patient, runs in Counter(scans.values()).items():
            if runs > 1:
                pairing.failures[patient] = (
                    f"It has {runs} scans of {name}. Choose one with --field or in a CSV manifest."
                )


def _is_volume(pairing: Pairing, file: _File) -> bool:
    if file.datatype in _SIDE_DATATYPES:
        return False
    try:
        return file.datatype == "anat" or inspect(pairing.root / file.path).channels == 1
    except ConversionError:
        return True


def _add_labels(pairing: Pairing, labels: list[_File], classifier: ContentClassifier) -> None:
    """Add a lone kind of label file, or masks of classes, as `label`, and others as fields."""
    kinds = defaultdict(list)
    for file in labels:
        kinds[file.pipeline, file.without("run", "acq", "rec")].append(file)
    masks = {
        kind: files
        for kind, files in kinds.items()
        if files[0].entity("label")
        and not classifier.first_clear(
            [pairing.root / file.path for file in files]
        ).has_several_classes
    }
    if len({files[0].entity("label") for files in masks.values()}) < max(len(masks), 2):
        masks = {}
    for files in masks.values():
        pairing.expect("label", "masks of {patient} under derivatives/")
        for file in files:
            pairing.add_mask(file.patient, "label", file.path, file.entity("label"))
    others = {kind: files for kind, files in kinds.items() if kind not in masks}
    uses = Counter(kind for _, kind in others)
    for (pipeline, kind), files in others.items():
        name = f"{pipeline}_{kind}" if uses[kind] > 1 and pipeline else kind
        name = "label" if len(kinds) == 1 else re.sub(r"\W+", "_", re.sub(r"desc-", "", name))
        pairing.labels.add(name)
        pairing.expect(name, f"{{patient}}_{kind}")
        for file in files:
            pairing.add(file.patient, name, file.path)
