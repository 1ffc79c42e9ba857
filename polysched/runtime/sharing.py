"""Let temporaries that are never needed at the same time use one buffer."""

from collections.abc import Mapping


def homes(nbytes: Mapping[str, int], lifetimes: Mapping[str, range]) -> dict[str, str]:
    """For each temporary, the one in whose buffer it lies, which is at least as large, and may be itself.

    The largest choose first. Each takes the smallest buffer that is free for all of its life.
    """
    tenants: dict[str, list[range]] = {}
    found = {}
    for name in sorted(lifetimes, key=lambda name: (-nbytes[name], lifetimes[name].start)):
        life = lifetimes[name]
        free = (home for home, lives in reversed(tenants.items()) if not any(_meet(life, other) for other in lives))
        found[name] = next(free, name)
        tenants.setdefault(found[name], []).append(life)
    return found


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop
