"""Wall-clock timing of function calls."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Call `function`, and return its result and the elapsed seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def measure_seconds(function: Callable[[], Any]) -> float:
    """Return the seconds that it takes to call `function` and to release its result."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_seconds(function: Callable[[], Any], repeat_count: int = 3) -> float:
    """Return the median seconds of `repeat_count` calls of `function`."""
    return float(np.median([time_call(function)[1] for _ in range(repeat_count)]))


def measure_interleaved(*functions: Callable[[], Any], round_count: int = 4) -> list[float]:
    """Return the minimum seconds of each function, over `round_count` rounds that call each once.

    The order is shuffled in each round, because the memory that one function frees can speed up the next.
    """
    rng = np.random.default_rng(0)
    min_seconds = np.full(len(functions), np.inf)
    for _ in range(round_count):
        for index in rng.permutation(len(functions)):
            min_seconds[index] = min(min_seconds[index], measure_seconds(functions[index]))
    return min_seconds.tolist()
