"""One run of the converter, from a plan to a whole store."""

import time
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from asyncslice.conversion.execution import run_jobs
from asyncslice.conversion.fingerprint import source_bytes
from asyncslice.conversion.options import Options
from asyncslice.conversion.planning import Plan, make_plan
from asyncslice.conversion.progress import progress_bar
from asyncslice.conversion.summary import ConversionSummary, abridged, group_warnings
from asyncslice.discovery import Cohort
from asyncslice.discovery.cases import failure_error
from asyncslice.errors import ConversionError
from asyncslice.store.catalog import StoreSettings, encode_catalog
from asyncslice.store.folder import StoreFolder
from asyncslice.store.records import PatientRecord

SKIP_ERRORS = (
    "Correct the files and run the same command again, or pass --skip-errors to convert the rest."
)


class Run:
    """Brings a store up to date with a cohort. Making one only reads."""

    def __init__(
        self, source: Path, cohort: Cohort, options: Options, folder: StoreFolder, overwrite: bool
    ) -> None:
        self._source = source
        self._cohort = cohort
        self._options = options
        self._folder = folder
        self._overwrite = overwrite
        self._stored = folder.read_conversion()
        in_use = self._stored is not None and not overwrite and folder.has_patients()
        if self._stored and in_use:
            options.check_continues(Options(**self._stored["options"]), folder.root)
        self.plan: Plan = make_plan(cohort, options, folder.root, overwrite)
        if self._stored and in_use:
            self._check_source(self._stored["source"])
            self._check_fields()
        self.notes = list(cohort.notes)
        self._converted: list[PatientRecord] = []
        self._warnings = {job.case.id: dict(job.info.warnings) for job in self.plan.jobs}

    def check_failures(self, skip_errors: bool) -> None:
        """Raise if a patient has failed and may not be skipped, or if none is left."""
        failures = self.plan.failures
        remaining = any(case.id not in failures for case in self._cohort.cases)
        if failures and not (skip_errors and remaining):
            raise failure_error(failures, SKIP_ERRORS if remaining else "")

    def convert(self, executor: Executor | None, skip_errors: bool, progress: bool) -> None:
        """Convert the planned patients, then publish the catalog."""
        folder = self._folder
        folder.lock()
        if self._stored is None:
            if folder.read_conversion() is not None:
                raise folder.busy()
            folder.mark(self._conversion())
        with (
            progress_bar("Converting", len(self.plan.jobs), progress) as advance,
            closing(run_jobs(self.plan.jobs, folder.staging, executor)) as outcomes,
        ):
            for job, outcome in outcomes:
                if isinstance(outcome, ConversionError):
                    self.plan.failures[job.case.id] = str(outcome)
                    del self._warnings[job.case.id]
                    self.check_failures(skip_errors)
                else:
                    # Only now, so that a run that achieves nothing leaves a whole store whole.
                    folder.withdraw_catalog()
                    folder.mark(self._conversion())
                    folder.install(outcome.staged)
                    self._converted.append(outcome.record)
                    self._warnings[job.case.id] |= outcome.warnings
                advance()
        self._publish()

    def summary(self, started: float) -> ConversionSummary:
        """What was done, or before `convert`, what would be."""
        jobs = [job for job in self.plan.jobs if job.case.id not in self.plan.failures]
        unchanged = self.plan.unchanged
        grids = [job.info.geometry for job in jobs] + [record.geometry for record in unchanged]
        sources = [job.sources for job in jobs] + [record.sources for record in unchanged]
        written = self._converted + unchanged if len(self._converted) == len(jobs) else []
        return ConversionSummary(
            store=self._folder.root,
            cohort=self._cohort,
            converted=[job.case.id for job in jobs],
            unchanged=[record.id for record in unchanged],
            failures=dict(sorted(self.plan.failures.items())),
            warnings=group_warnings(self._warnings),
            notes=self.notes,
            slices=sum(grid.stack_shape(self._options.planes[0])[0] for grid in grids),
            source_bytes=sum(map(source_bytes, sources)),
            store_bytes=sum(shard.size for record in written for shard in record.shards),
            seconds=time.perf_counter() - started,
        )

    def _check_source(self, stored: str) -> None:
        """A source may move, but another dataset must not replace a store's patients unasked."""
        if stored != str(self._source) and not self.plan.recognised:
            raise ConversionError(
                f"{self._folder.root} was converted from {stored}, and has none of the files of "
                f"{self._source}. Pass --overwrite to replace it, or choose another STORE."
            )

    def _check_fields(self) -> None:
        """A folder of labels that has moved away must not take the store's labels with it."""
        for name in self._folder.published_fields():
            if name not in self._cohort.fields:
                raise ConversionError(
                    f"{self._folder.root} has the field {name!r}, but {self._source} no longer "
                    "does. Restore its files, or pass --overwrite to convert without it."
                )

    def _publish(self) -> None:
        attributes = {case.id: case.attributes for case in self._cohort.cases}
        records = [
            replace(record, attributes=attributes[record.id])
            for record in self.plan.unchanged + self._converted
        ]
        listed = {record.folder for record in records}
        unlisted = self._folder.patient_folders(excluding=listed)
        if self._overwrite:
            for name in unlisted:
                self._folder.remove(name)
        elif unlisted:
            self.notes.append(
                f"Failed or gone from the source, so not in the catalog: {abridged(unlisted)}. "
                "Their folders are kept; delete them to free the space."
            )
        self._folder.mark(self._conversion())
        self._folder.publish_catalog(encode_catalog(self._settings(records[0]), records))

    def _settings(self, example: PatientRecord) -> StoreSettings:
        channel_names = {}
        for name, names in self._cohort.channel_names.items():
            if len(names) == (channels := len(example.fields[name].statistics)):
                channel_names[name] = names
            else:
                self.notes.append(
                    f"The source names {len(names)} channels of {name!r}, but the scans have "
                    f"{channels}. The names are left out."
                )
        return StoreSettings(
            planes=self._options.planes,
            compression=self._options.compression,
            fields=self._cohort.fields,
            labels=self._cohort.labels,
            class_names=self._cohort.class_names,
            channel_names=channel_names,
            conversion=self._conversion(),
        )

    def _conversion(self) -> dict[str, Any]:
        return {
            "source": str(self._source),
            "arguments": self._options.arguments() + ["--skip-errors"] * bool(self.plan.failures),
            "options": asdict(self._options),
        }
