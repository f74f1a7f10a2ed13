"""One run of the converter, from a source to a whole store."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from asyncslice.alignment import group_warnings
from asyncslice.checks import abridged
from asyncslice.conversion import labels, reruns
from asyncslice.conversion.capacity import check_capacity
from asyncslice.conversion.earlier_rules import reconcile
from asyncslice.conversion.execution import progress_bar, run_jobs
from asyncslice.conversion.fingerprint import source_bytes, without_file_names
from asyncslice.conversion.options import Options
from asyncslice.conversion.patient import StoreTarget, convert_patient
from asyncslice.conversion.planning import Job, make_plan
from asyncslice.conversion.summary import ConversionSummary
from asyncslice.discovery.cases import failure_error
from asyncslice.store.catalog import StoreSettings, catalog_lines
from asyncslice.store.folder import StoreFolder
from asyncslice.store.receipt import meanings, read_receipts
from asyncslice.store.records import PatientRecord
from asyncslice.store.recovery import Existing, read_existing

SKIP_ERRORS = (
    "Correct the files and run the same command again, or pass --skip-errors to convert the rest."
)


class ConversionRun:
    """Brings a store up to date with a source. Making one only reads."""

    def __init__(
        self,
        source: Path,
        options: Options,
        folder: StoreFolder,
        overwrite: bool,
        *,
        keep_chunks: bool,
        progress: bool,
    ) -> None:
        self._source = source
        self._folder = folder
        self._overwrite = overwrite
        self._progress = progress
        self._was_store = folder.is_store()
        existing = read_existing(folder.root) if self._was_store and not overwrite else None
        known = existing.settings if existing else None
        if existing:
            options = reruns.continued_options(existing, options, keep_chunks)
        self._options = options
        self._known_attributes = existing.attributes() if existing else {}
        self._cohort = options.find_cohort(source, known, self._known_attributes)
        self.plan = make_plan(self._cohort, options, existing)
        self.notes = list(self._cohort.notes)
        self._warnings = list(self._cohort.warnings)
        if existing:
            self._check_rerun(existing)
        self._channels = (existing.channels if existing else {}) | self.plan.channels
        self._settings = self._first_settings(known)
        check_capacity(self.plan, self._settings, self._channels)
        # Only a store that was whole can have been trained on.
        self._published = known if existing and existing.catalog else None
        self._converted: list[PatientRecord] = []
        self._marked: dict[str, Any] | None = None

    def check_failures(self, skip_errors: bool) -> None:
        """Raise if a patient has failed and may not be skipped, or if none is left."""
        failures = self.plan.failures
        remaining = any(case.id not in failures for case in self._cohort.cases)
        if failures and not (skip_errors and remaining):
            raise failure_error(failures, SKIP_ERRORS if remaining else "")

    def convert(self, executor: Executor | None, skip_errors: bool) -> None:
        """Convert the planned patients, then publish the catalog."""
        folder = self._folder
        folder.lock()
        if not self._was_store:
            if folder.is_store():
                raise folder.busy()
            self._mark()
        elif not self._overwrite:
            self._update_receipts()
        with progress_bar("Converting", len(self.plan.jobs), self._progress) as advance:
            # Missing label maps are filled with a value that the others must be seen not to use.
            fields, jobs = {*self._cohort.fields}, self.plan.jobs
            labelled = [job for job in jobs if job.case.fields.keys() == fields]
            unlabelled = [job for job in jobs if job.case.fields.keys() < fields]
            self._convert_all(labelled, executor, skip_errors, advance)
            if unlabelled or self._options.allow_unlabelled:
                self._choose_ignore_values(unlabelled)
            self._convert_all(unlabelled, executor, skip_errors, advance)
        self._publish()

    def summary(self, started: float) -> ConversionSummary:
        """Sum up what was done or, before `convert`, what would be."""
        jobs = [job for job in self.plan.jobs if job.case.id not in self.plan.failures]
        unchanged = self.plan.unchanged
        grids = [job.info.geometry for job in jobs] + [record.geometry for record in unchanged]
        sources = [job.sources for job in jobs] + [record.sources for record in unchanged]
        written = self._records() if len(self._converted) == len(jobs) else []
        doubts = {
            patient: warnings
            for patient, warnings in self.plan.warnings.items()
            if patient not in self.plan.failures
        }
        return ConversionSummary(
            store=self._folder.root,
            cohort=self._cohort,
            converted=[job.case.id for job in jobs],
            unchanged=[record.id for record in unchanged],
            failures=dict(sorted(self.plan.failures.items())),
            warnings=self._warnings + group_warnings(doubts),
            notes=self.notes,
            slices=sum(grid.stack_shape(self._options.planes[0])[0] for grid in grids),
            source_bytes=source_bytes(sources),
            store_bytes=sum(shard.size for record in written for shard in record.shards),
            seconds=time.perf_counter() - started,
        )

    def _records(self) -> list[PatientRecord]:
        return sorted(self.plan.unchanged + self._converted, key=lambda record: record.id)

    def _check_rerun(self, existing: Existing) -> None:
        """Refuse what would change the meaning of the store, and warn of the patients it loses."""
        plan = self.plan
        reruns.check_source(existing, plan, self._source)
        if plan.failures:
            self._cohort = reruns.with_known_classes(self._cohort, existing.settings)
        reruns.check_meanings(existing, plan, self._cohort)
        self._warnings += reconcile(existing, plan, self._cohort, self._progress)
        present = {case.id for case in self._cohort.cases} | plan.failures.keys()
        if gone := sorted(self._known_attributes.keys() - present):
            self._warnings.append(
                f"Gone from the source, and so dropped from the store: {abridged(gone, 8)}."
            )

    def _update_receipts(self) -> None:
        """Clean older receipts, and put the attributes in them before the catalog is withdrawn."""
        unchanged = {record.folder: record for record in self.plan.unchanged}
        attributes = self._known_attributes | {
            case.id: case.attributes for case in self._cohort.cases
        }
        for receipt in read_receipts(self._folder.root):
            old = receipt.record
            record = unchanged.get(old.folder) or replace(
                without_file_names(old), attributes=attributes.get(old.id, old.attributes)
            )
            if (record.sources, record.attributes) != (old.sources, old.attributes):
                self._folder.update_receipt(replace(receipt, record=record))

    def _first_settings(self, known: StoreSettings | None) -> StoreSettings:
        """Return the settings that are known before any voxel is read."""
        cohort = self._cohort
        channel_names = dict(known.channel_names) if known else {}
        for name, names in cohort.channel_names.items():
            if len(names) == (channels := self._channels.get(name, len(names))):
                channel_names[name] = names
            else:
                self._warnings.append(
                    f"The source names {len(names)} channels of {name!r}, but the scans have "
                    f"{channels}. The names are left out."
                )
        return StoreSettings(
            planes=self._options.planes,
            compression=self._options.compression,
            fields=cohort.fields,
            labels=cohort.labels,
            class_names=cohort.class_names,
            channel_names=channel_names,
            ignore_values=(known.ignore_values if known else {}) | cohort.ignore_values,
            one_hot=known.one_hot if known else {},
            regions=cohort.regions,
            regions_class_order=cohort.regions_class_order,
        )

    def _choose_ignore_values(self, waiting: list[Job]) -> None:
        settings = self._settings
        chosen = {
            name: labels.choose_ignore_value(name, settings, self._records(), waiting)
            for name in settings.labels
            if name not in settings.ignore_values
        }
        self._settings = replace(settings, ignore_values=settings.ignore_values | chosen)

    def _convert_all(
        self,
        jobs: list[Job],
        executor: Executor | None,
        skip_errors: bool,
        advance: Callable[[], None],
    ) -> None:
        """Convert patients, and move each into the store or note why it has failed."""
        folder, ignores = self._folder, self._cohort.ignore_values
        target = StoreTarget(folder.staging, self._settings, self._channels, ignores)
        with closing(run_jobs(partial(convert_patient, target=target), jobs, executor)) as outcomes:
            for job, outcome in outcomes:
                if isinstance(outcome, str):
                    self.plan.failures[job.case.id] = outcome
                    self.check_failures(skip_errors)
                else:
                    # Only now, so that a run that achieves nothing leaves a whole store whole.
                    folder.withdraw_catalog()
                    self._mark()
                    folder.install(outcome.staged)
                    self._converted.append(outcome.record)
                    self.plan.warnings[job.case.id] |= outcome.warnings
                advance()

    def _publish(self) -> None:
        records = self._records()
        one_hot = labels.find_one_hot(self._settings, records)
        self._settings = replace(self._settings, one_hot=one_hot, conversion=self._conversion())
        self.notes += labels.describe_settings(self._settings, records)
        if self._published:
            self._warnings += reruns.reinterpretations(
                self._published, self._settings, self._cohort
            )
        catalog = self._folder.stage(catalog_lines(self._settings, records))
        unlisted = self._folder.patient_folders(excluding={record.folder for record in records})
        if self._overwrite:
            for name in unlisted:
                self._folder.withdraw_catalog()
                self._folder.remove(name)
        elif unlisted:
            self.notes.append(
                f"Failed or gone from the source, so not in the catalog: {abridged(unlisted, 8)}. "
                "Their folders are kept; delete them to free the space."
            )
        self._mark()
        self._folder.publish(catalog)

    def _mark(self) -> None:
        marker = {"conversion": self._conversion(), "meanings": meanings(self._settings)}
        if marker != self._marked:
            self._folder.mark(marker)
            self._marked = marker

    def _conversion(self) -> dict[str, Any]:
        arguments = self._options.arguments()
        return {
            "source": str(self._source),
            "arguments": [*arguments, "--skip-errors"] if self.plan.failures else arguments,
            "options": self._options.to_json(),
        }
