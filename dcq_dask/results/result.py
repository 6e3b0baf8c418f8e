"""The public interface of a fitted model."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Unpack, get_args

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.events import Stage
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import SampleOptions
from dcq_dask.core.validation import check_count
from dcq_dask.core.variables import Variables
from dcq_dask.execution.factory import open_executor
from dcq_dask.io.aligned_data import align_data
from dcq_dask.io.formats.images import to_image
from dcq_dask.linalg.sparse import get_row_indices, scale_symmetric
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.preprocessing.ordinal_scores import OrdinalScores
from dcq_dask.results.graphs import network
from dcq_dask.results.model import Model
from dcq_dask.results.quality import Validation
from dcq_dask.results.queries import imputation, labels, transforms, validation
from dcq_dask.results.queries.imputation import ImputationOptions, Imputed
from dcq_dask.results.queries.query import Query
from dcq_dask.results.summary import format_html_table, summarize_result

if TYPE_CHECKING:
    import pandas as pd


class Result(Model):
    """A fitted sparse Gaussian graphical model, as `fit` and `open_result` return it.

    Matrices are in the data's units and the input's variable order. Below, p is the number of input
    variables, including those that are excluded from the model.

    After a rank-based `correlation`, `precision` is that of the normal scores. `variance`, `variance_of`,
    `covariance`, `solve` and `apply_precision` are still in the data's units: they combine the model's
    correlations with the standard deviations of the values.

    Methods label their output like the input: a DataArray on the grid of a field, a DataFrame or Series with
    the column names of a table, and otherwise an ndarray.

    A `data` argument is raw data in any form that `fit` accepts. It is read and preprocessed as the training
    data was, and keywords such as `period="2001:"` override how it is read. If the fit had `confounds`, pass
    them too, unless they are columns of `data`. If `data` is backed by Dask, or is a field in a file of over
    256 MiB, queries work on one chunk at a time, and their output is backed by Dask too.

    Attributes
    ----------
    precision : csr_array of shape (p, p)
        The sparse precision matrix Θ. It is exactly symmetric, and positive definite on the modeled
        variables. The rows and columns of `excluded` variables are empty.
    loadings : ndarray of shape (p, rank)
        The matrix U of a fit with `latent`, for which the model's full precision is `precision` - UUᵀ.
    block_precision : csr_array of shape (p, p)
        The block-diagonal initial estimate Θ̄. It equals `precision` if the problem was not partitioned.
    labels : ndarray of shape (p,)
        The top-level solver block of each variable, or -1 if it is excluded. Blocks are not communities.
    cut : Cut
        The weight of the thresholded covariance graph that lies between the top-level blocks.
    known_objective : float
        `objective` without the term -log det of `precision` on the `unfactored` variables.
    unfactored : ndarray of int
        The indices of the variables whose log-determinant is computed only when `objective` is first read.
    gap : float
        The duality gap: a certified upper bound on `objective` minus its minimum. It is `inf` if the solver
        stopped before it had a certificate.
    status : {"converged", "max_iter", "time_limit", "memory_limit", "stalled"}
        Why the solver stopped.
    alpha : float or ndarray of shape (p, p)
        The L1 penalty, on the scale that was solved.
    selection : Selection or None
        How `alpha` was selected, and the expected number of false edges at it. None if `alpha` is a matrix.
    quality : Quality or None
        How well the model describes its training data.
    excluded : ndarray of int
        The indices of the variables that are constant, entirely missing or `merged`.
    copies : ndarray of shape (n_duplicates, 2) or None
        One row for each variable that duplicates another up to sign and scale: its index, then the other's.
    variables : Variables
        The number of variables, their names or coordinates, and their grid.
    means : ndarray of shape (p,)
        The mean of each preprocessed variable, or NaN if it is entirely missing.
    scales : ndarray of shape (p,)
        The divisor of each variable: its standard deviation, or 1 if it was not standardized.
    variances : ndarray of shape (p,) or None
        The sample variance of each preprocessed variable. None for a store of format 1.
    n_samples : int or None
        The number of training samples. None for a covariance that was passed without `n_samples`.
    n_effective : float or None
        The effective sample size, if it was specified or estimated.
    preprocessing_state : dict
        The fitted parameters of the preprocessing steps, by their paths in a store.
    observed : ndarray of shape (p, ceil(n_samples / 8)) or None
        With `missing="pairwise"`, the mask of the samples in which each variable is observed, as packed bits.
    settings : Settings
        The keywords of `fit` that control preprocessing and the solver, with defaults filled in.
    fingerprint : str or None
        A SHA-256 digest of the input's values, if the fit had a store.
    history : tuple of Event
        The start of each stage and each solver iteration, in order of time.
    edge_weights : EdgeWeights or None
        The pairs from `prior` and `forbidden`, with their multipliers of `alpha`.
    reading : dict
        The options with which the input was read.
    as_read : AsRead
        Some of the sample labels, the parts of the input that were dropped, and the column of sample weights.
    sources : tuple of str
        The paths of the local files that the fit read.
    from_covariance : bool
        Whether the input was a covariance matrix instead of samples.
    inflation_terms : ndarray of shape (2, p) or None
        The rows a and b. The errors of the estimated means, seasonal cycle and trend multiply the variance of
        a new sample by a + b t², where t is its time from the trend's origin.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> result = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45)
    >>> result.converged, result.n_edges, result.precision.shape
    (True, 3, (4, 4))
    """

    def summary(self) -> dict[str, str]:
        """Return the summary that `dcq fit` and `dcq show` print.

        Returns
        -------
        dict of str to str
            The text of each row, by its label.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45).summary()["Edges"]
        '3 (mean degree 1.5)'
        """
        return summarize_result(self)

    def _repr_html_(self) -> str:
        return format_html_table(self.summary())

    def edges(self) -> "pd.DataFrame":
        """Return the edges, in decreasing order of absolute partial correlation.

        Returns
        -------
        DataFrame
            One row for each edge, with these columns:

            - `source` and `target`, the indices of its endpoints, with `source < target`.
            - The endpoints' names or coordinates, such as `source_name` or `target_lat`.
            - `precision` and `partial_correlation`.
            - `length_km`, if the variables have latitudes and longitudes.
            - `overlap`, the number of samples with both variables, with `missing="pairwise"`.
            - `frequency`, the fraction of subsamples with the edge, if StARS selected alpha.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3).edges().round(2)
           source  target  precision  partial_correlation
        0       0       1      -0.94                  0.6
        """
        return network.make_edge_table(self)

    def _find_modeled_index(self, selector: Any) -> int:
        """Return the index of the variable's representative. Raise `InputError` if that is excluded."""
        index = int(self.representatives[labels.find_variable_index(self.variables, selector)])
        if self.labels[index] < 0:
            label = self.variables.format_label(index)
            raise InputError(f"Variable {label} is not modeled, because it is constant or entirely missing.")
        return index

    def neighbors(self, of: Any) -> "pd.DataFrame":
        """Return the edges of one variable, in decreasing order of absolute partial correlation.

        Parameters
        ----------
        of : str, int or dict
            The variable's name, its index, or a dict of coordinates, which selects the nearest variable.

        Returns
        -------
        DataFrame
            The columns of `edges`, with this variable as the `source` of every row.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45)
        >>> sorted(result.neighbors(1)["target"])
        [0, 2]
        """
        return network.make_edge_table(self, self._find_modeled_index(of))

    def nodes(self) -> "pd.DataFrame":
        """Return the graph measures of each variable that is neither constant nor entirely missing.

        Returns
        -------
        DataFrame
            Indexed by `position`, the variable's index, with these columns:

            - The variable's name or coordinates.
            - `degree`, and `strength`, the sum of the absolute partial correlations of its edges.
            - `expected_influence`, the sum of the signed partial correlations.
            - `community`, as in `communities`, and `block`, as in `labels`.
            - `area_weighted_degree`, and `mean_edge_length` and `weighted_edge_length` in km, if the
              variables have latitudes and longitudes.
            - `loading_K` and `pattern_K`, for each hidden factor K from 1 to `rank`.

        Notes
        -----
        `area_weighted_degree` is the fraction of the modeled area that is connected to a cell.
        `weighted_edge_length` weights each edge by its absolute partial correlation.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45).nodes()["degree"].tolist()
        [1, 2, 2, 1]
        """
        return network.make_node_table(self)

    def communities(self) -> Any:
        """Return each variable's community, by the Louvain method on the absolute partial correlations.

        Returns
        -------
        ndarray of shape (p,), Series or DataArray
            Communities are numbered from 0 in decreasing order of size. Constant and entirely missing
            variables have -1.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> covariance = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.9], [0.0, 0.9, 1.0]]
        >>> dcq.fit(covariance=covariance, alpha=0.3).communities().tolist()
        [1, 0, 0]
        """
        return labels.label_values(self.variables, self.community_labels[self.representatives], "community")

    def to_xarray(self) -> Any:
        """Return the measures of `nodes` on the input's grid.

        Returns
        -------
        xarray.Dataset or dict of str to xarray.Dataset
            NaN for constant and entirely missing variables. An input without a grid gives the dimension
            `variable`. A fit to several fields gives one Dataset for each field.

        Examples
        --------
        >>> import xarray as xr
        >>> import dcq_dask as dcq
        >>> field = xr.DataArray(dcq.datasets.chain(400, 4).reshape(400, 2, 2), dims=("time", "y", "x"))
        >>> dcq.fit(field, alpha=0.45).to_xarray()["degree"].values.tolist()
        [[1.0, 2.0], [2.0, 1.0]]
        """
        return network.to_xarray(self)

    def to_nifti(self, values: Any) -> Any:
        """Convert voxel values to an image in the space of the NIfTI scan that was fitted.

        Parameters
        ----------
        values : DataArray or array-like of shape (p,) or (n, p)
            One or several maps, such as the output of `correlation`.

        Returns
        -------
        nibabel.Nifti1Image
            3D for one map, and 4D for several. It is 0 outside the mask and where `values` is NaN.

        Examples
        --------
        >>> import nibabel
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> scan = nibabel.Nifti1Image(dcq.datasets.chain(200, 8).T.reshape(2, 2, 2, 200), np.eye(4))
        >>> result = dcq.fit(scan, alpha=0.2)
        >>> result.to_nifti(result.correlation(0)).shape
        (2, 2, 2)
        """
        return to_image(self.variables, align_data(values, self.variables, "values").values)

    def to_networkx(self) -> Any:
        """Return the graph of the modeled variables.

        Returns
        -------
        networkx.Graph
            Nodes are keyed by name if the names are unique, and otherwise by index. They have the columns of
            `nodes` as attributes. Each edge has its `partial_correlation`, the absolute value of that as its
            `weight`, and the optional columns of `edges`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> sorted(dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45).to_networkx().edges)
        [(0, 1), (1, 2), (2, 3)]
        """
        return network.to_networkx(self)

    def diagnostics(self) -> dict[str, Any]:
        """Return measures of the solver's partition, and the duration of each stage.

        Returns
        -------
        dict
            With these keys, where Θ and Θ̄ are on the scale that was solved:

            - `block_sizes`: the number of variables in each block, by its value in `labels`.
            - `normalized_cut` and `excess_norm`: the fields of `cut`.
            - `within_cluster_ratio`: the fraction of Σ Θ_ij² over i ≠ j that lies within blocks.
            - `block_distance`: the Frobenius norm of Θ - Θ̄.
            - `seconds`: the duration of each stage, by its name.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> diagnostics = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45).diagnostics()
        >>> diagnostics["block_sizes"].tolist(), diagnostics["within_cluster_ratio"]
        ([4], 1.0)
        """
        precision = scale_symmetric(self.precision, self.scales)
        block_precision = scale_symmetric(self.block_precision, self.scales)
        rows = get_row_indices(precision)
        columns = precision.indices
        off_diagonal_squares = precision.data**2 * (rows != columns)
        within_cluster_ratio = 1.0
        if off_diagonal_squares.any():
            within_block_sum = off_diagonal_squares[self.labels[rows] == self.labels[columns]].sum()
            within_cluster_ratio = float(within_block_sum / off_diagonal_squares.sum())

        # In reverse, so that the first event of each stage sets its start time.
        start_times = {event.stage: event.seconds for event in reversed(self.history)}
        stages = sorted(start_times, key=get_args(Stage).index)
        durations = {
            stage: start_times[next_stage] - start_times[stage] for stage, next_stage in pairwise(stages)
        }
        return {
            "block_sizes": np.bincount(self.labels[self.labels >= 0]),
            "normalized_cut": self.cut.normalized,
            "excess_norm": self.cut.excess_norm,
            "within_cluster_ratio": within_cluster_ratio,
            "block_distance": float(np.linalg.norm((precision - block_precision).data)),
            "seconds": durations,
        }

    def variance(self) -> Any:
        """Return the model's variance of each preprocessed variable.

        Returns
        -------
        ndarray of shape (p,), Series or DataArray
            0 for a constant variable, and NaN for an entirely missing one.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.fit(covariance=[[4.0, 0.9], [0.9, 1.0]], alpha=0.3).variance().round(1).tolist()
        [4.0, 1.0]
        """
        variances = self.compute_model_variances() * self.unit_factors**2
        return labels.label_values(self.variables, variances, "variance")

    def variance_of(self, weights: Any, tol: float = 1e-7) -> float:
        """Return the model's variance of a weighted sum of the variables, such as a portfolio or an index.

        Parameters
        ----------
        weights : array-like of shape (p,), Series, dict or DataArray
            The weights w. Labeled weights are aligned by their labels. Omitted variables, and the NaN cells
            of a DataArray, have weight 0.
        tol : float, default 1e-7
            The relative tolerance of the conjugate gradient method.

        Returns
        -------
        float
            wᵀΣw, where Σ is the model's covariance.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> round(result.variance_of([0.5, 0.5]), 2)
        0.8
        """
        aligned_weights = labels.align_weights(self.variables, weights)
        if (ordinal_scores := self.preprocessing.get_step(OrdinalScores)) and ordinal_scores.levels:
            self.variables.raise_if_any(
                ordinal_scores.levels.is_ordinal & (aligned_weights != 0),
                "A polychoric model has only a latent variable, without the data's units,",
                "For the variance of a sum of their categories, fit with correlation='pearson'.",
            )
        return self.compute_sum_variance(aligned_weights * self.unit_factors, tol)

    def correlation(self, of: Any) -> Any:
        """Return the model's marginal correlation of every variable with one variable.

        Parameters
        ----------
        of : str, int or dict
            The variable's name, its index, or a dict of coordinates, which selects the nearest variable.

        Returns
        -------
        ndarray of shape (p,), Series or DataArray
            NaN for constant and entirely missing variables.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3).correlation(0).round(2).tolist()
        [1.0, 0.6]
        """
        index = self._find_modeled_index(of)
        variances = self.compute_model_variances()
        covariances = self.compute_dense_covariance(np.array([index]))[:, 0]
        variance_products = np.where(variances > 0, variances, np.nan) * variances[index]
        correlations = (covariances / np.sqrt(variance_products)).clip(-1, 1)
        return labels.label_values(self.variables, correlations, "correlation")

    def _compute_covariance_columns(self, indices: Indices) -> Floats:
        """Return columns of the model's covariance, in the data's units."""
        columns = self.compute_dense_covariance(indices)
        columns *= self.unit_factors[:, None]
        columns *= self.unit_factors[indices]
        return columns

    def covariance(self, columns: Any = None) -> Any:
        """Return the model's dense covariance matrix, or some of its columns.

        Parameters
        ----------
        columns : str, int, dict, list, slice or boolean mask, optional
            One variable or a list of variables, each as a name, an index or a dict of coordinates. An
            integer is always an index, even if the variables' names are integers. By default, all variables.

        Returns
        -------
        ndarray, Series, DataFrame or DataArray
            Of shape (p, k) for k columns. A single variable gives one value for each variable, on the grid
            if there is one. The entries of constant and entirely missing variables are 0.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.covariance().round(2).tolist()
        [[1.0, 0.6], [0.6, 1.0]]
        >>> result.covariance(1).round(2).tolist()
        [0.6, 1.0]
        """
        variables = self.variables
        dtype_kind = np.asarray(columns).dtype.kind
        # Integers are looked up without the names, so that they are always indices.
        lookup_variables = Variables(variables.count) if dtype_kind in "iu" else variables
        if columns is None:
            indices = np.arange(variables.count)
        elif isinstance(columns, slice) or dtype_kind == "b":
            indices = np.arange(variables.count)[columns]
        elif np.ndim(columns):
            indices = np.array([labels.find_variable_index(lookup_variables, item) for item in columns], int)
        else:
            index = labels.find_variable_index(lookup_variables, columns)
            column = self._compute_covariance_columns(np.array([index]))[:, 0]
            return labels.label_values(variables, column, "covariance")
        return labels.label_columns(variables, self._compute_covariance_columns(indices), indices)

    def solve(self, values: Any) -> Any:
        """Multiply by the model's covariance without forming it, by solving with the precision.

        Parameters
        ----------
        values : array-like of shape (p,) or (p, k), Series, DataFrame, DataArray or dict
            A vector, a map, or a matrix with one row for each variable. Excluded variables are treated as 0.

        Returns
        -------
        ndarray, Series, DataFrame, DataArray or dict
            The product, with the shape and the labels of `values`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.solve([1.0, 1.0]).round(2).tolist()
        [1.6, 1.6]
        """
        factors = self.unit_factors[:, None]
        return labels.apply_to_columns(
            self.variables, lambda columns: factors * self.multiply_by_covariance(factors * columns), values
        )

    def apply_precision(self, values: Any) -> Any:
        """Multiply by the model's precision, including any hidden factors. This is the inverse of `solve`.

        Parameters
        ----------
        values : array-like of shape (p,) or (p, k), Series, DataFrame, DataArray or dict
            A vector, a map, or a matrix with one row for each variable. Excluded variables are treated as 0.

        Returns
        -------
        ndarray, Series, DataFrame, DataArray or dict
            The product, with the shape and the labels of `values`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.apply_precision([1.6, 1.6]).round(2).tolist()
        [1.0, 1.0]
        """
        factors = self.unit_factors[:, None]
        return labels.apply_to_columns(
            self.variables, lambda columns: self.multiply_by_precision(columns / factors) / factors, values
        )

    @expand_signature
    def transform(self, data: Any, **reading: Unpack[SampleOptions]) -> Any:
        """Convert raw samples to the scale that was solved: preprocess, subtract `means`, divide by `scales`.

        Parameters
        ----------
        data : array-like of shape (n, p), DataFrame, DataArray, dict or path
            Raw samples, in any form that `fit` accepts.

        Returns
        -------
        ndarray, DataFrame, DataArray or dict
            With the shape and the labels of `data`. With `log_returns`, the first sample is dropped.

        Notes
        -----
        After a rank-based `correlation`, values are mapped to normal scores by linear interpolation among up
        to 2,000 training quantiles. Beyond them, each tail continues as a fitted log-normal tail, so an
        outlier gets a moderate score. `impute` and `sample` extend the tails linearly instead.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = 5 * dcq.datasets.chain(400, 4) + 10
        >>> dcq.fit(samples, alpha=0.45).transform(samples).std(axis=0).round(2).tolist()
        [1.0, 1.0, 1.0, 1.0]
        """
        query = Query.from_raw(self, data, dict(reading))
        return query.label_preprocessed(
            query.map_samples("transform", transforms.transform_batch, self.variables.count)
        )

    def inverse_transform(self, values: Any) -> Any:
        """Convert the output of `transform` back to the data's units, with its seasonal cycle and trend.

        Log returns are not converted back to prices. The confounds are taken to be at their training means.

        Parameters
        ----------
        values : array-like of shape (n, p), DataFrame, DataArray or dict
            Samples on the scale that was solved. They need dates if the fit used dates.

        Returns
        -------
        ndarray, DataFrame, DataArray or dict
            With the shape and the labels of `values`.

        Examples
        --------
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> samples = 5 * dcq.datasets.chain(400, 4) + 10
        >>> result = dcq.fit(samples, alpha=0.45)
        >>> np.allclose(result.inverse_transform(result.transform(samples)), samples)
        True
        """
        query = Query.from_transformed(self, values)
        restored = query.map_samples(
            "inverse-transform", transforms.inverse_transform_batch, self.variables.count
        )
        return query.aligned.unflatten(restored)

    @expand_signature
    def log_likelihood(
        self, samples: Any, *, prepared: bool = False, **reading: Unpack[SampleOptions]
    ) -> Floats:
        """Return the log-density of each sample, marginalizing over its missing values (NaN).

        The density is that of the preprocessed values, such as returns or anomalies, with no Jacobian term.

        Parameters
        ----------
        samples : array-like of shape (n, p), DataFrame, DataArray, dict or path
            Raw samples, in any form that `fit` accepts.
        prepared : bool, default False
            Whether `samples` is already preprocessed, but not yet centered and scaled as by `transform`.

        Returns
        -------
        ndarray of shape (n,)
            In nats. With `log_returns`, n raw samples give n - 1 values.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.log_likelihood([[1.0, 1.0], [1.0, -1.0]]).round(1).tolist()
        [-2.2, -4.1]
        """
        if prepared:
            aligned = align_data(samples, self.variables, "samples", keep_lazy=True)
            query = Query(self, samples, aligned, SampleBatch(aligned.values, None))
            function = transforms.compute_preprocessed_log_densities
        else:
            query = Query.from_raw(self, samples, dict(reading))
            function = transforms.compute_raw_log_densities
        return query.map_samples("log-likelihood", function, 1)[:, 0]

    @expand_signature
    def impute(
        self,
        data: Any,
        noise: Any = 0.0,
        *,
        aggregates: Mapping[Any, Any] | None = None,
        calibration: Any = None,
        parameter_uncertainty: bool | None = None,
        client: Any = None,
        **reading: Unpack[SampleOptions],
    ) -> Imputed:
        """Return the conditional mean and standard deviation of each value, given its sample's observations.

        A fit with `log_returns` cannot impute, because a missing price affects two returns.

        Parameters
        ----------
        data : array-like of shape (n, p) or (p,), DataFrame, Series, DataArray, dict or path
            Raw samples, with NaN for missing values. Variables that labeled data omits count as missing.
        noise : float, array-like of shape (p,) or (n, p), Series, DataFrame, DataArray or dict, default 0.0
            The standard deviation of each observation's independent error, in the data's units. It may be NaN
            where nothing is observed. Values with noise are estimated too, and the others are returned
            unchanged. It must be 0 after ranks or logarithms.
        aggregates : dict, optional
            By name, the weights of a sum such as a regional mean, in any form that `variance_of` takes.
        calibration : array-like, DataFrame, DataArray, dict or path, optional
            Complete samples that the fit has not seen. They are imputed with each pattern of missing values
            and noise in `data`, and the standard deviations are rescaled to match their errors.
        parameter_uncertainty : bool, optional
            Whether the standard deviations include the errors of the estimated means, seasonal cycle and
            trend. By default they do, unless alpha was given and the fit had no `anomalies`, `detrend` or
            `confounds`.
        client : distributed.Client or False, optional
            The cluster on which to solve the distinct patterns of missing values. By default, the current
            Dask client if there is one, and otherwise threads. False stays in this process. Lazy
            output runs wherever it is computed.

        Returns
        -------
        Imputed
            The pair (`mean`, `std`), each in the data's units and labeled like `data`. It also has
            `aggregate_mean` and `aggregate_std`.

        Notes
        -----
        After `most_variable`, the other columns of a table are returned unchanged, and those of sparse data
        are omitted. After ranks or logarithms, the moments are computed by quadrature. Weight of an aggregate
        on variables that the fit never observed is dropped, with a warning.

        Parameter uncertainty multiplies each variance by the factor in `inflation_terms`, which also gives
        noisy observations more weight. Stores from version 0.2 and earlier lack these terms.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> imputed = result.impute([1.0, float("nan")], aggregates={"average": [0.5, 0.5]})
        >>> imputed.mean.round(2).tolist(), imputed.std.round(2).tolist()
        ([1.0, 0.6], [0.0, 0.8])
        >>> print(imputed.aggregate_mean["average"].round(2), imputed.aggregate_std["average"].round(2))
        0.8 0.4
        """
        query = Query.from_raw(self, data, dict(reading), allow_absent=True)
        options = ImputationOptions(noise, aggregates, calibration, parameter_uncertainty)
        return imputation.impute_missing_values(
            query, options, open_executor(client, self.settings.n_threads)
        )

    def sample(
        self,
        n: int,
        random_state: Any = None,
        given: Any = None,
        *,
        noise: Any = 0.0,
        parameter_uncertainty: bool | None = None,
    ) -> Any:
        """Draw random samples from the model, or draw the missing values of existing samples.

        Parameters
        ----------
        n : int
            The number of draws, at least 1.
        random_state : int or numpy.random.Generator, optional
            The seed of the draws.
        given : array-like, DataFrame, Series, DataArray, dict or path, optional
            Raw samples, with NaN for the values to draw from their conditional distribution.
        noise, parameter_uncertainty : optional
            As for `impute`. With `given`, the draws come from the distribution whose moments that returns.

        Returns
        -------
        ndarray, DataFrame, DataArray or dict
            Without `given`, n samples of preprocessed data, such as anomalies, with shape (n, p) or on the
            grid. With `given`, n completed copies of it in the data's units, along a new first axis.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> result = dcq.fit(covariance=[[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
        >>> result.sample(5, random_state=0).shape
        (5, 2)
        >>> result.sample(3, random_state=0, given=[1.0, float("nan")])[:, 0].tolist()
        [1.0, 1.0, 1.0]
        """
        draw_count = check_count("n", n, 1)
        rng = np.random.default_rng(random_state)
        if given is None:
            if np.ndim(noise) or noise or parameter_uncertainty:
                raise InputError("noise and parameter_uncertainty have an effect only with given=.")
            return labels.label_values(self.variables, imputation.draw_samples(self, draw_count, rng))
        query = Query.from_raw(self, given, {}, allow_absent=True)
        return imputation.draw_conditional_samples(
            query, ImputationOptions(noise, parameter_uncertainty=parameter_uncertainty), draw_count, rng
        )

    @expand_signature
    def validate(self, data: Any, **reading: Unpack[SampleOptions]) -> Validation:
        """Score the model on samples, which should be held out from the fit.

        Parameters
        ----------
        data : array-like of shape (n, p), DataFrame, DataArray, dict or path
            Raw samples, in any form that `fit` accepts. Missing values (NaN) are marginalized out.

        Returns
        -------
        Validation
            The `gain` in log-density over independent variables, and the calibration of the leading mode.

        Warns
        -----
        ModelWarning
            If the samples' mean squared z-score under the model exceeds 2. The excess is subtracted from
            `gain`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(300, 4)
        >>> dcq.fit(samples[:200], alpha=0.45).validate(samples[200:]).gain > 0
        True
        """
        return validation.validate_model(self, data, dict(reading))
