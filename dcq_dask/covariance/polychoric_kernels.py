"""Kernels for polychoric correlations: contingency tables, and the maximum-likelihood correlation of each.

With ρ = sin θ, the bivariate normal distribution function at the thresholds (h, k) is Φ(h) Φ(k) + G(θ), where
G(0) = 0 and G'(θ) = exp(-(h² + k² - 2 h k sin θ) / (2 cos² θ)) / 2π (Plackett 1954). The search for θ
integrates G' along its steps.
"""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import allocating_kernel, jitable, kernel, subroutine, uint

MAX_THRESHOLD = 8.0  # Stands for infinity.
MAX_ANGLE = float(np.arcsin(0.999))
ANGLE_TOLERANCE = 1e-6
MAX_ITERATIONS = 60
MIN_PROBABILITY = 1e-12  # A smaller probability of a cell is lost in the error of the integration.
PANEL_FRACTION = 0.2  # A quadrature panel spans at most this fraction of the distance from θ to ±π/2.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)


@subroutine
def _find_levels(values: Floats, levels: Floats) -> int:
    """Write the distinct `values` other than NaN to `levels`, in ascending order.

    Return their number, or stop and return 0 if `levels` is too short.
    """
    level_count = 0
    for value in values:
        is_known = np.isnan(value)
        for index in range(uint(level_count)):  # A search that stops early would mispredict its branch.
            is_known |= levels[index] == value
        if not is_known:
            if level_count == len(levels):
                return 0
            position = level_count
            while position and levels[position - 1] > value:
                levels[position] = levels[position - 1]
                position -= 1
            levels[position] = value
            level_count += 1
    return level_count


@kernel
def encode_levels(variables: Floats, levels: Floats, counts: Indices, codes: Indices) -> None:
    """Write each variable's distinct values to `levels`, their `counts`, and each value's index to `codes`.

    All arrays have one row per variable. NaN gets the code `levels.shape[1]`. `counts` and `codes` must hold
    zeros on entry, and a variable with too many levels leaves its counts at 0.
    """
    for row in range(len(variables)):
        values = variables[row]
        row_codes = codes[row]
        for index in range(_find_levels(values, levels[row])):
            level = levels[row, index]
            count = 0
            for sample in range(uint(len(values))):
                row_codes[sample] += values[sample] > level
                count += values[sample] == level
            counts[row, index] = count
        for sample in range(uint(len(values))):
            row_codes[sample] = levels.shape[1] if np.isnan(values[sample]) else row_codes[sample]


@kernel
def count_pairs(codes: Indices, rows: Indices, columns: Indices, tables: Floats) -> None:
    """Add to `tables[m]` the joint counts of the variables `rows[m]` and `columns[m]`.

    `codes` has one row of unsigned category indices per variable.
    """
    for index in range(len(rows)):
        first = codes[rows[index]]
        second = codes[columns[index]]
        table = tables[index]
        for sample in range(len(first)):
            table[first[sample], second[sample]] += 1


@jitable
def _add_derivatives(
    angle: float, weight: float, row_thresholds: Floats, column_thresholds: Floats, cells: Floats
) -> None:
    """Add `weight` times the derivative of each cell's probability by the angle to `cells`."""
    sine = np.sin(angle)
    factor = -0.5 / (1 - sine * sine)
    for row, h in enumerate(row_thresholds):
        for column, k in enumerate(column_thresholds):
            if max(abs(h), abs(k)) < MAX_THRESHOLD:
                value = weight / (2 * np.pi) * np.exp(factor * (h * h + k * k - 2 * h * k * sine))
                cells[row, column] += value
                cells[row + 1, column] -= value
                cells[row, column + 1] -= value
                cells[row + 1, column + 1] += value


@jitable
def _integrate_probabilities(
    start: float, stop: float, row_thresholds: Floats, column_thresholds: Floats, probabilities: Floats
) -> None:
    """Update the cells' `probabilities` from the angle `start` to the angle `stop`."""
    while start != stop:
        max_width = PANEL_FRACTION * (np.pi / 2 - abs(start))
        end = min(max(stop, start - max_width), start + max_width)
        half_width = (end - start) / 2
        for index in range(len(_NODES)):
            angle = start + half_width * (1 + _NODES[index])
            weight = half_width * _WEIGHTS[index]
            _add_derivatives(angle, weight, row_thresholds, column_thresholds, probabilities)
        start = end


@jitable
def _compute_score(table: Floats, probabilities: Floats, derivatives: Floats) -> tuple[float, float]:
    """Return the log-likelihood's derivative and the Fisher information. NaN means an impossible count."""
    score = 0.0
    information = 0.0
    for row in range(len(table)):
        for column in range(len(table)):
            if probabilities[row, column] > MIN_PROBABILITY:
                ratio = derivatives[row, column] / probabilities[row, column]
                score += table[row, column] * ratio
                information += derivatives[row, column] * ratio
            elif table[row, column]:
                return np.nan, np.nan
    return score, information


@allocating_kernel
def maximize_likelihoods(
    tables: Floats, independent_tables: Floats, row_thresholds: Floats, column_thresholds: Floats
) -> Floats:
    """Return the correlation that maximizes the likelihood of each of the (m, k, k) `tables` of proportions.

    `independent_tables` has the products of their margins, and the thresholds have shape (m, k - 1). The
    search takes one step of Fisher scoring and then secant steps, and bisects where those leave its bracket.
    """
    correlations = np.empty(len(tables))
    derivatives = np.empty(tables.shape[1:])
    for index in range(len(tables)):
        thresholds = row_thresholds[index], column_thresholds[index]
        probabilities = independent_tables[index].copy()
        lower = -MAX_ANGLE
        upper = MAX_ANGLE
        angle = 0.0
        previous_angle = np.nan
        previous_score = np.nan
        for _ in range(MAX_ITERATIONS):
            derivatives.fill(0)
            _add_derivatives(angle, 1.0, *thresholds, derivatives)
            score, information = _compute_score(tables[index], probabilities, derivatives)
            if not information > 0:  # The angle is too far from 0, or else a variable is constant.
                score = -angle
            if score >= 0:
                lower = angle
            if score <= 0:
                upper = angle
            curvature = (previous_score - score) / (angle - previous_angle)
            next_angle = angle + score / (curvature if curvature > 0 else information)
            if not (information > 0 and lower <= next_angle <= upper):
                next_angle = (lower + upper) / 2
            previous_score = score if information > 0 else np.nan
            previous_angle = angle
            angle = next_angle
            if abs(angle - previous_angle) < ANGLE_TOLERANCE:
                break
            _integrate_probabilities(previous_angle, angle, *thresholds, probabilities)
        correlations[index] = np.sin(angle)
    return correlations
