"""Let temporaries that are never needed at the same time use one buffer."""

from collections.abc import Mapping


def assign_buffers(nbytes: Mapping[str, int], lifetimes: Mapping[str, range]) -> dict[str, str]:
    """For each temporary, the owner of its buffer: one that is at least as large, and may be itself.

    The largest choose first. Each takes the smallest buffer that is free for all of its life.
    """
    busy: dict[str, list[range]] = {}  # By owner, largest first.
    owners = {}
    for name in sorted(lifetimes, key=lambda name: (-nbytes[name], lifetimes[name].start)):
        life = lifetimes[name]
        free = [owner for owner, lives in busy.items() if not any(_meet(life, other) for other in lives)]
        owners[name] = free[-1] if free else name
        busy.setdefault(owners[name], []).append(life)
    return owners


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
