"""`convert`, the one converter behind the function and the command."""

import errno
import os
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path

from asyncslice.alignment.options import UNTURNED
from asyncslice.checks import one_of
from asyncslice.conversion.execution import thread_pool
from asyncslice.conversion.options import Options
from asyncslice.conversion.run import ConversionRun
from asyncslice.conversion.summary import ConversionSummary
from asyncslice.discovery import FieldPatterns
from asyncslice.discovery.cases import failure_error
from asyncslice.discovery.discover import absolute, parse_labels
from asyncslice.discovery.frames import parse_frames, parse_label_frame
from asyncslice.discovery.patterns import as_texts, parse_patterns
from asyncslice.discovery.walk import broken_link
from asyncslice.errors import ConversionError, UsageError, warn
from asyncslice.store.codec import COMPRESSIONS
from asyncslice.store.folder import StoreFolder
from asyncslice.store.tiles import DEFAULT_CHUNKS, parse_chunks


def convert(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    plane: str | Sequence[str] = "axial",
    orient: str = "RAS",
    compression: str = "lz4",
    chunks: str | None = None,
    field: FieldPatterns | None = None,
    label: str | Sequence[str] | None = None,
    nan: float | None = None,
    trust_voxel_order: bool = False,
    resample: bool = False,
    suv: bool = False,
    allow_unlabelled: bool = False,
    attributes: str | os.PathLike[str] | None = None,
    frames: str | None = None,
    label_frame: int | str | None = None,
    series: FieldPatterns | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    skip_errors: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> ConversionSummary:
    """Convert scans to a store, or bring a store up to date with them.

    Example:
        >>> convert("Task09_Spleen", "spleen.zarr", plane=["axial", "coronal"]).patients
        41

    Args:
        source: A scan, a folder of scans or DICOM series, a CSV manifest or a MONAI datalist.
        store: The folder to write: new, empty, or a store.
        plane: One or more of "axial", "coronal", "sagittal", and "i", "j" and "native" for each
            file's first, second and third axis. The first is the default.
        orient: An axis code, or "keep". Voxels are flipped and permuted, never resampled. "index"
            is "keep" that pairs files of one shape by array index, whatever their headers say.
        compression: "lz4", "delta", "zstd" or "none". "delta" loads fastest, but other Zarr
            tools read it only where asyncslice is installed.
        chunks: The tile that slices are cut into, such as "128x128", or "slice". By default a
            store keeps its own, and a new one gets tiles of about 128 x 128.
        field: Patterns in place of the detected layout, such as `{"image": "{patient}/ct.nii.gz"}`
            or `["image={patient}/ct.nii.gz"]`. Several for one name are its channels.
        label: The fields that are label maps, or "none". By default their names and content tell.
        nan: The value that replaces NaN and infinity. By default images keep them.
        trust_voxel_order: Pair a file with its image by array index where its header does not
            place it on the image's grid, and accept a DICOM mask that names another patient.
        resample: Put fields that lie on other grids onto the first image's, and uneven DICOM
            slices onto an even grid.
        suv: Store PET as SUV by body weight.
        allow_unlabelled: Keep the patients that have no label map. Theirs holds the ignore value.
        attributes: A table whose columns are joined to the patients by id. A store keeps the
            attributes that it has.
        frames: "patients" makes each time frame of a 4D scan a patient.
        label_frame: With `frames`, the frame that a 3D label map was drawn on, counted from 0, or
            "all". The other frames are unlabelled.
        series: Which DICOM series to take, by modality or description, and as which fields:
            `{"ct": "CT", "pet": "PT"}` or `["ct=CT", "pet=PT"]`.
        workers: How many patients to convert at once, on threads. By default one per core, and
            never more than fit in memory. 0 and 1 convert in the calling thread.
        executor: Convert on this executor instead. Its workers must see the same paths.
        dry_run: Pair the files and check their headers, but write nothing. Patients that cannot
            be converted are listed in the summary.
        skip_errors: Leave out the patients that cannot be converted, and list them in the summary.
        overwrite: Convert every patient anew, even where the store has other options.
        progress: Show a progress bar.

    Raises:
        ConversionError: The source cannot be read, or the store cannot be written. Patients that
            were finished are kept, and the same call converts the rest.
    """
    started = time.perf_counter()
    if attributes == "":
        raise UsageError("attributes is empty. Give it the path of a table.")
    options = Options(
        planes=list(dict.fromkeys(name.lower() for name in as_texts(plane))),
        orient=orient.lower() if orient.lower() in UNTURNED else orient.upper(),
        compression=one_of("compression", COMPRESSIONS, compression.lower()),
        field=[str(pattern) for pattern in parse_patterns(field)],
        label=parse_labels(label),
        nan=None if nan is None else float(nan),
        trust_voxel_order=bool(trust_voxel_order),
        resample=bool(resample),
        allow_unlabelled=bool(allow_unlabelled),
        attributes=str(absolute(attributes)) if attributes else None,
        frames=parse_frames(frames),
        series=as_texts(series) or None,
        chunks=DEFAULT_CHUNKS if chunks is None else parse_chunks(chunks),
        suv=bool(suv),
        label_frame=parse_label_frame(label_frame, frames),
    )
    options.reading()  # It refuses an unknown plane or orientation.
    if workers is not None and (executor is not None or workers < 0):
        raise UsageError(f"workers is 0 or more, and excludes an executor; got {workers}.")
    _check_paths(source, store)
    source, store = absolute(source), absolute(store)
    try:
        # The folder closes first. That ends the running jobs early, which the pool waits for.
        with ExitStack() as pool, StoreFolder(store) as folder:
            if folder.is_store() and not dry_run:
                folder.lock()
            run = ConversionRun(
                source, options, folder, overwrite, keep_chunks=chunks is None, progress=progress
            )
            if not dry_run:
                run.check_failures(skip_errors)
                threads = thread_pool(workers, run.plan.jobs, run.notes)
                run.convert(executor or pool.enter_context(threads), skip_errors)
    except OSError as error:
        raise _cannot_write(store, error, executor is not None) from error
    summary = run.summary(started)
    skipped = [str(failure_error(summary.failures))] if summary.failures and not dry_run else []
    for message in summary.warnings + skipped:
        warn(message)
    return summary


def _check_paths(source: str | os.PathLike[str], store: str | os.PathLike[str]) -> None:
    """Refuse a URL, a broken link, and a source within the store."""
    for location in (os.fspath(source), os.fspath(store)):
        if "://" in location:
            raise UsageError(
                f"The converter works on local paths, not on a {location.partition(':')[0]} URL. "
                "Convert to a local folder, then upload that folder."
            )
    for role, path in ("source", source), ("store", store):
        if link := broken_link(Path(os.path.expanduser(path))):  # noqa: PTH111
            raise ConversionError(
                f"The {role} {path} cannot be reached: {link} is a link to {link.readlink()}, "
                "which is missing or leads in a loop. Correct the link, or mount its disk."
            )
    source, store = absolute(source), absolute(store)
    if source.resolve().is_relative_to(store.resolve()):
        raise ConversionError(f"The source {source} lies within the store. Choose another STORE.")


def _cannot_write(store: Path, error: OSError, delegated: bool) -> ConversionError:
    remedy = "Correct that"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "The disk or your quota is full. Free some space"
    elif delegated and isinstance(error, FileNotFoundError):
        remedy = "See that every worker has the store at this same path"
    return ConversionError(
        f"Cannot write to {store}: {error}. {remedy}, then run the same command again; patients "
        "that were finished are kept."
    )
