"""The stored form of finished solves and of checkpoints: a record name and a dictionary of arrays."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.linalg.sparse import extract_submatrix
from dcq_dask.problems.certificate import Certificate, Solution


class SolveRecord(NamedTuple):
    """A precision matrix, as the CSR arrays "data", "indices" and "indptr", and any further arrays."""

    name: str
    arrays: dict[str, Any]

    @staticmethod
    def from_precision(name: str, precision: sparse.csr_array, **extra_arrays: Any) -> "SolveRecord":
        """Build a record of `precision` and of the `extra_arrays` that are not None."""
        arrays = {"data": precision.data, "indices": precision.indices, "indptr": precision.indptr}
        arrays |= {key: value for key, value in extra_arrays.items() if value is not None}
        return SolveRecord(name, arrays)

    @staticmethod
    def from_solution(block_name: str, solution: Solution, variables: Indices) -> "SolveRecord":
        """Build the record of a finished block, whose variables have the indices `variables`."""
        return SolveRecord.from_precision(
            f"block-{block_name}",
            solution.precision,
            variables=variables,
            objective=solution.certificate.objective,
            gap=solution.certificate.gap,
            loadings=solution.loadings,
            lacks_log_det=solution.certificate.lacks_log_det,
        )

    @property
    def precision(self) -> sparse.csr_array:
        arrays = self.arrays
        size = len(arrays["indptr"]) - 1
        return sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), (size, size))

    def reorder(self, variables: Indices) -> "SolveRecord":
        """Return the record for `variables`, which must be a permutation of its own."""
        old_indices = np.argsort(self.arrays["variables"])[np.argsort(np.argsort(variables))]
        arrays = self.arrays | {"variables": variables}
        if "loadings" in arrays:
            arrays["loadings"] = arrays["loadings"][old_indices]
        if "watched" in arrays:
            arrays["watched"] = np.argsort(old_indices).astype(np.int32)[arrays["watched"]]
        precision = SolveRecord.from_precision(self.name, extract_submatrix(self.precision, old_indices))
        return SolveRecord(self.name, arrays | precision.arrays)

    @property
    def solution(self) -> Solution:
        """The solution in a record that `from_solution` built."""
        certificate = Certificate(
            float(self.arrays["objective"]),
            float(self.arrays["gap"]),
            lacks_log_det=bool(self.arrays.get("lacks_log_det")),
        )
        return Solution(self.precision, certificate, self.arrays.get("loadings"))


def find_record(
    records: dict[str, dict[str, Any]], name: str, variables: Indices | None = None
) -> SolveRecord | None:
    """Return the record called `name`, or None if it is absent or is for other `variables`.

    A plan depends on the hardware and the version, so a block's name alone does not identify its variables. A
    record of the same variables in another order is permuted to match.
    """
    if name not in records:
        return None
    record = SolveRecord(name, records[name])
    if variables is None or np.array_equal(record.arrays["variables"], variables):
        return record
    has_same_variables = np.array_equal(np.sort(record.arrays["variables"]), np.sort(variables))
    return record.reorder(variables) if has_same_variables else None
