"""Some samples of a dataset, from their read plan to their arrays."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from asyncslice.augment import Elastic
from asyncslice.dataset.draws import subkeys, uniform
from asyncslice.dataset.index import SliceIndex
from asyncslice.dataset.patient import Patient
from asyncslice.dataset.placement import FRAME, deform, place_samples, sample_affines
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.runner import Runner
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import OUTPUT, STEP, Plan

Sample = dict[str, Any]
Signature = tuple[tuple[str, str, tuple[int, ...]], ...]

# A step's key has this many subkeys for its own use. Those of a sample's channels follow.
_OWN_SUBKEYS = 8
_NOT_FOUND = np.iinfo(np.int64).max


def extra_arrays(recipe: Recipe, index: SliceIndex) -> Signature:
    """The name, type and shape of a sample's arrays that are no fields."""
    axes = max(len(recipe.size), 2)
    shapes = {"affine": (4, 4), "spacing": (axes,)}
    tile = () if index.tiles is None else (("tile", "int64", (axes,)),)
    return (*((name, "float64", shapes[name]) for name in recipe.geometry), *tile)


class Reading:
    """The plan is made when it is first needed, in array operations over all samples.

    Args:
        samples: Indices into the dataset.
        patients: Each sample's opened patient.
        keys: What each sample's augmentation is drawn from, if the recipe has steps.
    """

    def __init__(
        self,
        recipe: Recipe,
        index: SliceIndex,
        samples: Sequence[int],
        patients: Sequence[Patient],
        keys: Array | None,
        runner: Runner,
    ) -> None:
        self.runner = runner
        self._recipe = recipe
        self._samples = np.array(samples)
        self._slices = index.slices[self._samples]
        self._tiles = None if index.tiles is None else index.tiles[self._samples]
        self._patients = patients
        self._keys = None if keys is None else subkeys(keys[:, None], np.arange(len(recipe.steps)))
        self._distinct = dict.fromkeys(patients)
        self._stacks = [stack for patient in self._distinct for stack in patient.stacks]
        self._frames = np.frombuffer(b"".join([one.frame for one in patients]), FRAME)

    def advise(self) -> None:
        """Have the system fetch the chunks in the background."""
        self.runner.advise(self._stacks, self._planned[0])

    def into_batch(self, columns: Mapping[str, Array], rows: Sequence[int]) -> None:
        """Fill some rows of a batch's arrays, which must fit every sample."""
        plan, owners, extras = self._planned
        targets = [columns[name] for name in self._patients[0].fields]
        sizes = np.array([target.size // len(target) for target in targets])
        plan.outputs["start"] += np.array(rows)[owners] * sizes[plan.outputs["target"]]
        plan.targets[:] = targets
        self.runner.run(self._stacks, plan, bypass_cache=True)
        for name, values in extras.items():
            columns[name][rows] = values

    def into_samples(self) -> list[Sample]:
        """Make each sample with arrays of its own."""
        plan, owners, extras = self._planned
        samples: list[Sample] = [
            {name: np.empty(shape, dtype) for name, dtype, shape in patient.signature}
            for patient in self._patients
        ]
        plan.outputs["target"] += np.array([0, *accumulate(map(len, samples))], np.int32)[owners]
        plan.targets[:] = [array for sample in samples for array in sample.values()]
        self.runner.run(self._stacks, plan)
        for place, (sample, patient) in enumerate(zip(samples, self._patients, strict=True)):
            sample.update({name: values[place].copy() for name, values in extras.items()})
            sample.update(patient=patient.id, slice=self._slices.item(place), **patient.attributes)
        return samples

    @cached_property
    def _planned(self) -> tuple[Plan, Array, dict[str, Array]]:
        """The plan without stacks and targets, each output's sample, and the extra arrays."""
        self._check_slices()
        patients = self._patients
        matrices = place_samples(
            self._recipe, self._frames, self._slices, self._tiles, self._keys, self._search
        )
        outputs = np.frombuffer(bytearray().join([one.outputs for one in patients]), OUTPUT)
        owners = np.arange(len(patients)).repeat([one.output_count for one in patients])
        outputs["matrix"] += matrices[owners]
        outputs["sample"] = self._samples[owners]
        outputs["stack"] += self._starts([len(one.stacks) for one in self._distinct])[owners]
        plan = Plan([], outputs, [])
        if any(sizes := [len(one.classes) for one in self._distinct]):
            outputs["first_class"] += self._starts(sizes)[owners]
            plan = plan._replace(classes=_joined([one.classes for one in self._distinct]))
        if self._keys is not None:
            plan = self._with_intensity_steps(self._with_elastic(plan, owners), owners)
        return plan, owners, self._extras(matrices)

    def _starts(self, sizes: list[int]) -> Array:
        """Where each sample's part begins, of a table with a part for each distinct patient."""
        starts = dict(zip(self._distinct, accumulate(sizes, initial=0), strict=False))
        return np.array([*map(starts.__getitem__, self._patients)], np.int32)

    def _check_slices(self) -> None:
        """A user's function tells its depths only now."""
        beyond = self._slices >= self._frames["stored"][:, 0]
        if beyond.any():
            place = int(beyond.argmax())
            self.runner.progress[0] = self._samples.item(place)
            layout = self._patients[place].layout
            raise UsageError(
                f"Slice {self._slices[place]} was asked of {layout.name}, which has slices 0 to "
                f"{layout.stored[0] - 1}. Correct the dataset's slices."
            )

    def _search(self, places: Array, positions: Array, keys: Array) -> tuple[Array, Array]:
        """See `placement.Search`. Of a map with several channels, the least priority wins."""
        parts, tables = zip(*(self._patients[place].search for place in places), strict=True)
        outputs = _joined(parts)
        owners = np.arange(len(places)).repeat([*map(len, parts)])
        stack_starts = self._starts([len(one.stacks) for one in self._distinct])
        outputs["stack"] += stack_starts[places][owners]
        outputs["first_class"] = np.array([0, *accumulate(map(len, tables))])[owners]
        outputs["matrix"][:, 0, 3] = positions[owners]
        outputs["sample"] = self._samples[places][owners]
        outputs["seed"] = subkeys(keys[owners], outputs["channel"])
        outputs["start"] = 3 * np.arange(len(outputs))
        found = np.empty((len(outputs), 3), np.int64)
        self.runner.run(self._stacks, Plan([], outputs, [found], classes=_joined(tables)))
        order = np.lexsort((found[:, 0], owners))
        best = order[(np.diff(owners, prepend=-1) > 0) & (found[order, 0] != _NOT_FOUND)]
        found[best, 0] = positions[owners[best]]
        return places[owners[best]], found[best]

    def _with_elastic(self, plan: Plan, owners: Array) -> Plan:
        assert self._keys is not None
        for place, step in enumerate(self._recipe.steps):
            if isinstance(step, Elastic):
                is_3d = len(self._recipe.size) == 3
                chosen, points = deform(step, self._frames, self._keys[:, place], is_3d)
                size = int(np.prod(points.shape[1:]))
                plan.outputs["first_point"] = ((np.cumsum(chosen) - chosen) * size)[owners]
                plan.outputs["points"][chosen[owners]] = points.shape[2:]
                return plan._replace(points=points.reshape(-1))
        return plan

    def _with_intensity_steps(self, plan: Plan, owners: Array) -> Plan:
        assert self._keys is not None
        numbered = self._recipe.intensity_steps
        if not numbered:
            return plan
        images = np.flatnonzero(plan.outputs["step_count"])
        channels = images - np.searchsorted(owners, owners[images])
        keys = self._keys[owners[images]][:, [place for place, _ in numbered]]
        own_keys = subkeys(keys, _OWN_SUBKEYS + channels[:, None])
        shared, own = uniform(keys, 4), uniform(own_keys, 4)
        steps = np.zeros(keys.shape, STEP)
        steps["seed"] = own_keys.astype(np.uint32)
        for at, (_, step) in enumerate(numbered):
            happens = (shared[:, at, 0] < step.p) & (own[:, at, 0] < step.per_channel)
            steps["kind"][:, at] = happens * int(step.kind)
            steps["values"][:, at] = step.values(
                own[:, at, 1:], shared[:, at, 1:], self._recipe.size
            )
        plan.outputs["first_step"][images] = np.arange(len(images)) * len(numbered)
        return plan._replace(steps=steps.reshape(-1))

    def _extras(self, matrices: Array) -> dict[str, Array]:
        axes = max(len(self._recipe.size), 2)
        extras = {}
        if self._recipe.geometry:
            affines = sample_affines(self._frames, matrices)
            spacings = np.linalg.norm(affines[:, :3, axes - 1 :: -1], axis=1)
            known = {"affine": affines, "spacing": spacings}
            extras = {name: known[name] for name in self._recipe.geometry}
        if self._tiles is not None:
            extras["tile"] = self._tiles[:, -axes:].astype(np.int64)
        return extras


def _joined(tables: Sequence[Array]) -> Array:
    """np.concatenate takes long to compare the members of structured types."""
    return np.frombuffer(bytearray().join([one.tobytes() for one in tables]), tables[0].dtype)
