"""Estimates in words. They have two or three digits, since a model knows no more."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    return _scaled(1e6 * seconds, ("µs", "ms", "s"))


def amount(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def rounded(number: float) -> str:
    """To two digits."""
    return f"{float(f'{number:.2g}'):,.1f}".removesuffix(".0")


def _scaled(number: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:.3g} {units[-1]}" if number < 999.5 else f"{number:,.0f} {units[-1]}"
