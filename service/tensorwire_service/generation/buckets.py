"""The sizes that batches are padded to. Each new size builds a program, and all padding is wasted work."""

from __future__ import annotations


def power_of_two(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)


def power_of_two_below(size: int) -> int:
    """At least 1."""
    return 1 << max(size.bit_length() - 1, 0)


def half_octave(size: int, least: int = 1) -> int:
    """Rounds up to one of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    above = power_of_two(size, least)
    return above * 3 // 4 if above >= 32 and max(size, least) <= above * 3 // 4 else above
