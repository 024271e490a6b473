"""The workers and prefetch factors that picks.py times a whole epoch of, for each workload."""

import itertools


def _cross(workers: list[int], prefetch: tuple[int, ...] = (2,)) -> list[tuple[int, int]]:
    return list(itertools.product(workers, prefetch))


GRID = {
    "photos": _cross([0, 1, 2, 3, 4, 8]) + _cross([2, 4], (8,)),
    "remote": _cross([0, 1, 4, 16, 32, 48, 64, 96, 128]) + _cross([48, 64], (8,)),
    "step_bound": _cross([0, 1, 2, 3, 4, 5, 6, 8, 16]),
    "stragglers": _cross([0, 1, 4, 8, 16, 32, 64]) + _cross([4, 8, 12, 16, 32], (8, 32)),
    "tensors": _cross([0, 1, 2, 4]) + _cross([2], (8,)),
    "congested": _cross([0, 1, 4, 5, 6, 8, 12, 16, 32]),
    "slow_open": _cross([0, 1, 4, 6, 8, 12, 16, 32]),
    "mixed": _cross([0, 1, 4, 8, 12, 16, 24, 32]),
    "photos_cnn": _cross([0, 1, 2, 3, 4]),
    "text": _cross([0, 1, 2, 4]),
    "uneven": _cross([0, 1, 4, 8, 12, 16, 24]),
    "flaky": _cross([0, 1, 4, 8, 10, 12, 16]),
    "crowded": _cross([0, 1, 2, 3, 4, 8]),
}


def name_of(pick: list[int]) -> str:
    return f"{pick[0]},{pick[1] if pick[0] else 2}"
