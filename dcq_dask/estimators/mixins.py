"""Mixins that give the estimators their input validation and their handling of a Dask client."""

from copy import copy
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from dcq_dask.estimators.labels import COLUMNS, get_labels, require_fitted_columns, require_same_rows
from dcq_dask.io.annotated_matrix import densify_matrix
from dcq_dask.io.containers import require_array_like


class SparseInputMixin(BaseEstimator):
    """Accept sparse samples by densifying them, since centering would make them dense anyway."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_samples(self, X: Any, **options: Any) -> Any:
        """Densify `X`, check its labels, and return the output of scikit-learn's `validate_data`.

        With `reset=True`, the default, record the column labels. Otherwise require the recorded ones.
        """
        require_array_like(X, "X")
        validated = validate_data(self, densify_matrix(X, "X"), **options)
        require_same_rows(X, y=options.get("y"))
        if options.get("reset", True):
            self._column_labels = get_labels(X, COLUMNS)
        else:
            require_fitted_columns(self, X)
        return validated


class SharedClientMixin(BaseEstimator):
    """Share the Dask `client` between clones and omit it from pickles, as it cannot be copied or pickled."""

    client: Any

    def __sklearn_clone__(self) -> Self:
        # `copy` goes through `__getstate__`, so the copy that is cloned has no connection.
        cloned = super(SharedClientMixin, copy(self)).__sklearn_clone__()
        cloned.client = self.client
        return cloned

    def __getstate__(self) -> dict[str, Any]:
        picklable_client = None if self.client else self.client  # Preserves client=False.
        return super().__getstate__() | {"client": picklable_client}
