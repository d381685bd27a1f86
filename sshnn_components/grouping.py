"""Grouping by key."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the lists of `items` with equal `key(item)`, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
