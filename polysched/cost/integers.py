"""Rounding of counts and sizes."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def ceiling_power(number: int) -> int:
    """The least power of two that is no less than `number`."""
    return 1 << max(number - 1, 0).bit_length()


def floor_power(number: int) -> int:
    """The greatest power of two that is no more than `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)
