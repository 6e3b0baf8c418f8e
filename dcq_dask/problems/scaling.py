"""Conversion between a `Problem`, which has unit variances, and the input's variables and units."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.linalg.sparse import assemble_blocks, extract_submatrix, scale_symmetric


class ProblemScaling(NamedTuple):
    """Which variables of the input a problem contains, and how they were rescaled."""

    n_variables: int  # In the input, including the excluded ones.
    modeled_indices: Indices  # The input index of each of the problem's variables.
    diagonal: Floats  # The modeled variances plus any penalty on the diagonal, on the scale of alpha.
    factors: Floats  # The precision in the input's units is factors[i] * Θ_ij * factors[j].

    @property
    def objective_offset(self) -> float:
        """The objective on the scale of alpha, minus the objective at unit variances."""
        return float(np.log(self.diagonal).sum())

    def to_input_scale(self, precision: sparse.csr_array) -> sparse.csr_array:
        """Convert the problem's precision to the input's units and order. Excluded rows are empty."""
        with np.errstate(over="ignore"):
            scaled = scale_symmetric(precision, self.factors)
        if np.isinf(scaled.data).any():
            raise InputError(
                "In the data's units, the precision matrix is beyond the range of float64. Rescale the data."
            )
        return assemble_blocks([(self.modeled_indices, scaled)], self.n_variables)

    def scatter_rows(self, values: Floats, fill_value: int) -> Floats:
        """Expand one row per modeled variable to one per input variable, with `fill_value` in the others."""
        expanded = np.full((self.n_variables, *values.shape[1:]), fill_value, values.dtype)
        expanded[self.modeled_indices] = values
        return expanded

    def to_problem_scale(self, precision: sparse.csr_array) -> sparse.csr_array:
        """Convert a precision in the input's units to the problem's. An empty row gets a unit diagonal."""
        scaled = scale_symmetric(extract_submatrix(precision, self.modeled_indices), 1 / self.factors)
        is_empty_row = np.diff(scaled.indptr) == 0
        if not is_empty_row.any():
            return scaled
        return (scaled + sparse.diags_array(is_empty_row.astype(float))).tocsr()
