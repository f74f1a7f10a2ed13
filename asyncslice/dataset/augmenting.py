"""The draws that a plan holds besides its matrices: elastic displacements and intensity steps."""

import math

import numpy as np

from asyncslice.augment import Elastic
from asyncslice.dataset.draws import subkeys, uniform
from asyncslice.dataset.recipe import Recipe
from asyncslice.grid import Array
from asyncslice.read.plan import MAX_DISPLACEMENT, STEP, Plan

# A step's key has this many subkeys for its own use. Those of a sample's channels follow.
_OWN_SUBKEYS = 8


def add_elastic(plan: Plan, recipe: Recipe, frames: Array, keys: Array, owners: Array) -> Plan:
    """`keys` is (samples, steps), and `owners` has each output's sample."""
    found = [(at, step) for at, step in enumerate(recipe.steps) if isinstance(step, Elastic)]
    if not found:
        return plan
    ((at, step),), is_3d = found, len(recipe.size) == 3
    chosen: Array = uniform(keys[:, at], 1)[:, 0] < step.p
    frames, shape = frames[chosen], (step.points if is_3d else 1, step.points, step.points)
    count = math.prod(shape)
    draws = uniform(subkeys(keys[chosen, at], 1), 3 * count).reshape(len(frames), 3, count)
    millimetres: Array = (2 * draws - 1) * step.magnitude
    millimetres[:, 0] *= is_3d
    voxels = frames["step"][..., None] * (np.linalg.inv(frames["basis"]) @ millimetres)
    voxels[:, 0] *= is_3d
    plan.outputs["first_point"] = (np.cumsum(chosen) - chosen)[owners] * 3 * count
    plan.outputs["points"][chosen[owners]] = shape
    points = np.clip(voxels, -MAX_DISPLACEMENT, MAX_DISPLACEMENT).astype(np.float32)
    return plan._replace(points=points.reshape(-1))


def add_intensity_steps(plan: Plan, recipe: Recipe, keys: Array, owners: Array) -> Plan:
    """Every image output gets a row of all steps, in which those that do not happen are skipped."""
    numbered = recipe.intensity_steps
    if not numbered:
        return plan
    images = np.flatnonzero(plan.outputs["step_count"])
    channels = images - np.searchsorted(owners, owners[images])
    shared_keys = keys[owners[images]][:, [at for at, _ in numbered]]
    own_keys = subkeys(shared_keys, _OWN_SUBKEYS + channels[:, None])
    shared, own = uniform(np.stack([shared_keys, own_keys]), 4)
    kinds, p, per_channel = np.array([(one.kind, one.p, one.per_channel) for _, one in numbered]).T
    steps = np.zeros(own_keys.shape, STEP)
    steps["kind"] = kinds * ((shared[..., 0] < p) & (own[..., 0] < per_channel))
    steps["seed"] = own_keys.astype(np.uint32)
    for at in np.flatnonzero(steps["kind"].any(axis=0)):
        steps["values"][:, at] = numbered[at][1].values(
            own[:, at, 1:], shared[:, at, 1:], recipe.size
        )
    plan.outputs["first_step"][images] = np.arange(len(images)) * len(numbered)
    return plan._replace(steps=steps.reshape(-1))
