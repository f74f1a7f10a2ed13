"""A loader's saved state.

Its keys never change and its values are the same on all ranks, since checkpointing libraries
restore only the keys that a fresh state has, and give every rank the same value.
"""

import copy
from collections.abc import Mapping
from typing import Any

from asyncslice.checks import whole_number
from asyncslice.errors import UsageError
from asyncslice.loader.order import Order, Progress
from asyncslice.sampling.base import blank_checkpoint

STATE_VERSION = 1
# Added to the order's description, which a release that knows no restarts then refuses.
_RESTART = ", restart "


def save_state(order: Order, data: str) -> dict[str, Any]:
    """Return where `order` stands. `data` describes the dataset."""
    progress = order.current()
    restart = f"{_RESTART}{progress.restart}" if progress.restart and progress.position else ""
    return {
        "version": STATE_VERSION,
        "epoch": progress.epoch,
        "position": progress.position,
        "in_order": not progress.scattered,
        "seed": order.seed,
        "world_size": order.ranks.world_size,
        "order": order.sampler.describe() + restart,
        "data": data,
        "sampler": copy.deepcopy(progress.checkpoint),
    }


def load_state(order: Order, data: str, state: Mapping[str, Any]) -> None:
    """Move `order` to `state`, or refuse and leave it as it is."""
    _check_form(state)
    position = state["position"]
    _require_same("data", state["data"], data, "Open the same slices of the same scans.")
    saved_order, restart = _split_restart(str(state["order"]))
    _require_same("order", saved_order, order.sampler.describe(), "Use the saved options.")
    if order.given_seed is not None:
        _require_same("seed", state["seed"], order.given_seed, "Use that seed, or seed=None.")
    if position and not order.sampler.elastic:
        remedy = 'It can change in mid-epoch only with shuffle="exact".'
        _require_same("world_size", state["world_size"], order.ranks.world_size, remedy)
    if not state["in_order"]:
        raise UsageError(
            "This state was saved in mid-epoch with in_order=False, so it cannot tell which "
            "batches are done. Save between epochs, or use in_order=True. To go on from the start "
            f"of an epoch, call loader.set_epoch({state['epoch']}) and load no state."
        )
    checkpoint = copy.deepcopy(dict(state["sampler"]))
    order.restore(state["seed"], Progress(state["epoch"], position, checkpoint, restart))


def _split_restart(order: str) -> tuple[str, int]:
    plain, _, restart = order.rpartition(_RESTART)
    return (plain, int(restart)) if plain and restart.isdecimal() else (order, 0)


def _check_form(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise UsageError(
            f"This loader state has version {version}, but this release of asyncslice reads up to "
            f"version {STATE_VERSION}. Upgrade asyncslice."
        )
    keys = {"epoch", "position", "in_order", "seed", "world_size", "order", "data", "sampler"}
    if not (
        version == STATE_VERSION
        and keys <= state.keys()
        and isinstance(state["sampler"], Mapping)
        and blank_checkpoint().keys() <= state["sampler"].keys()
    ):
        raise UsageError(
            f"Expected all that AsyncSliceLoader.state_dict() returned, not {state!r:.200}."
        )
    for key, least in (("epoch", 0), ("position", 0), ("seed", None)):
        whole_number(f"The state's {key}", state[key], least)


def _require_same(what: str, saved: Any, present: Any, remedy: str) -> None:
    if saved != present:
        raise UsageError(
            f"Cannot resume: the state's {what} is {saved}, but this loader's is {present}. "
            f"{remedy}"
        )
