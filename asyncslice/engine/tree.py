"""Walking the nested mappings, lists and tuples that samples and batches are made of."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

Path = tuple[Any, ...]


def map_leaves(
    tree: Any,
    change: Callable[[Path, Any], Any],
    is_leaf: Callable[[Any], bool] | None = None,
    sequence: type | None = None,
    path: Path = (),
) -> Any:
    """Return `tree` with each leaf changed, in containers of the same types.

    Args:
        is_leaf: Which containers are not to be entered.
        sequence: Another type for lists and plain tuples.
    """
    if tree is None or (is_leaf and is_leaf(tree)):
        return change(path, tree)
    mapping = isinstance(tree, (dict, Mapping))  # The first is many times quicker to tell.
    if not (mapping or isinstance(tree, (list, tuple))):
        return change(path, tree)
    items = tree.items() if mapping else enumerate(tree)
    changed = {
        key: map_leaves(item, change, is_leaf, sequence, (*path, key)) for key, item in items
    }
    if mapping:
        return changed if type(tree) is dict else _same_mapping(tree, changed)
    if hasattr(tree, "_fields"):
        return type(tree)(*changed.values())
    return (sequence or type(tree))(changed.values())


def _same_mapping(original: Any, content: dict[Any, Any]) -> Any:
    try:
        if not isinstance(original, MutableMapping):
            return type(original)(content)
        clone = copy.copy(original)  # As torch does, since the constructor's arguments are unknown.
        attributes = getattr(clone, "__dict__", {})
        # The items may live in an attribute, which the copy must not share.
        for name in [name for name, item in attributes.items() if isinstance(item, dict)]:
            attributes[name] = attributes[name].copy()
        clone.update(content)
    except TypeError:
        return content
    return clone
