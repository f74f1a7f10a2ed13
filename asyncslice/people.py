"""Joining the patients that are one person."""

from collections.abc import Hashable, Iterable


def leaders(ties: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """Return for each id the least of those that share something with it, also through others.

    Args:
        ties: Pairs of an id and a thing that it has, such as a scan or a subject.
    """
    parents: dict[str, str] = {}
    holders: dict[Hashable, str] = {}

    def leader(member: str) -> str:
        while parents.setdefault(member, member) != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member

    for member, thing in ties:
        pair = leader(holders.setdefault(thing, member)), leader(member)
        parents[max(pair)] = min(pair)
    return {member: leader(member) for member in parents}
