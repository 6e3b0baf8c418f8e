"""The declaration of every option.

Function signatures, validation, command-line flags and stored settings are all derived from this module.
"""

import math
import os
from typing import Annotated, Any, Literal, TypedDict

from dcq_dask.core import validation
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.events import Listener
from dcq_dask.core.option_schema import Option, OptionValues


class ReadingOptions(TypedDict, total=False):
    """Options that select the data within an input and control its parsing."""

    variable: Annotated[
        str | None,
        Option(
            "The name of the data variable, sheet, array, column heading or 10x feature type to read, if the "
            "input has several."
        ),
    ]
    layer: Annotated[
        str | None,
        Option(
            "The AnnData layer to read in place of X. raw reads the layer of that name, or else the raw "
            "attribute, which .raw always selects."
        ),
    ]
    mask: Annotated[Any, Option("An image that marks the voxels to model.", metavar="FILE")]
    columns: Annotated[
        str | list[str] | None,
        Option(
            "The variables to model: names, or column indices of an array.", check=validation.check_strings
        ),
    ]
    select: Annotated[
        Any,
        Option(
            "Select by coordinate value, such as level=500, level=500,850, lat=-30:30 or level=all.",
            {},
            check=validation.check_select,
            metavar="NAME=VALUE",
        ),
    ]
    region: Annotated[
        Any,
        Option(
            "Select a bounding box: south, north, west and east, in degrees.",
            check=validation.check_region,
            metavar="S,N,W,E",
        ),
    ]
    time_dimension: Annotated[
        str | None, Option("The name of the sample dimension of a field, if it is not detected.")
    ]
    period: Annotated[
        Any,
        Option(
            "Select an inclusive date range, such as 1990:2000 or 1990-06: (open-ended).",
            check=validation.check_period,
        ),
    ]
    months: Annotated[
        Any, Option("Select samples by calendar month, such as 12,1,2.", check=validation.check_months)
    ]
    transpose: Annotated[
        bool, Option("Read a table that has one row per variable and one column per sample.", False)
    ]
    index: Annotated[
        str | list[str] | None,
        Option("A column that holds sample labels and is not modeled.", check=validation.check_strings),
    ]
    pivot: Annotated[
        Any,
        Option(
            "The sample, variable and value columns of a table in long format.",
            check=validation.check_pivot,
            metavar="SAMPLE,VARIABLE,VALUE",
        ),
    ]
    header_row: Annotated[
        Any,
        Option(
            "The row number of the column names, from 1. Use 0 for no header, or 1,2 to join two rows.",
            check=validation.check_rows,
        ),
    ]
    last_row: Annotated[
        int | None, Option("The number of the table's last row, if other content follows it.", minimum=1)
    ]
    drop: Annotated[
        str | list[str] | None,
        Option("The label of a row or column to exclude.", check=validation.check_strings),
    ]
    keep: Annotated[
        str | list[str] | None,
        Option(
            "The label of a row or column to accept as data, although an input check rejected it.",
            check=validation.check_strings,
        ),
    ]
    decimal: Annotated[
        Literal[".", ","] | None, Option("The decimal separator of a text file, if it is ambiguous.")
    ]
    na_values: Annotated[
        str | list[str] | None,
        Option(
            "An additional string or number that marks a missing value, such as -9999.",
            check=validation.check_strings,
        ),
    ]
    encoding: Annotated[str | None, Option("The character encoding of a text file that is not UTF-8.")]


class SampleOptions(ReadingOptions, total=False):
    """The reading options, plus per-sample covariates and weights, which in Python may be arrays."""

    confounds: Annotated[
        Any,
        Option(
            "Covariates to regress out: column names, or a table with one row per sample.",
            metavar="NAMES|FILE",
        ),
    ]
    sample_weight: Annotated[
        Any,
        Option(
            "The weight of each sample: a column name, or a table with one row per sample.",
            metavar="NAME|FILE",
        ),
    ]


class EdgeListOptions(TypedDict, total=False):
    """Lists of edges that have their own penalties."""

    prior: Annotated[
        Any, Option("A list of known edges, which get a zero or reduced penalty.", metavar="FILE")
    ]
    forbidden: Annotated[Any, Option("A list of edges that are constrained to zero.", metavar="FILE")]


class InputOptions(EdgeListOptions, total=False):
    """Inputs of a fit in addition to the samples, or instead of them."""

    covariance: Annotated[Any, Option("A covariance matrix of shape (p, p), to fit instead of samples.")]
    n_samples: Annotated[
        int | None, Option("The number of samples that the covariance matrix was computed from.", minimum=1)
    ]
    init: Annotated[
        Any,
        Option(
            "An earlier result to use as a warm start. In Python, also a positive definite matrix.",
            metavar="STORE",
        ),
    ]


class PreparationOptions(TypedDict, total=False):
    """Preprocessing options, in the order in which they are applied."""

    lags: Annotated[
        Any,
        Option(
            "Include each variable at these lags, counted in samples, such as 0,1.",
            check=validation.check_lags,
        ),
    ]
    normalization: Annotated[
        Literal["auto", "depth", "clr", "none"],
        Option(
            "Remove each sample's size from counts (depth), or take the centered log-ratios of a composition "
            "(clr). auto takes depth for whole numbers with log1p or from AnnData or 10x, and clr for "
            "non-negative rows with a constant sum.",
            "auto",
        ),
    ]
    log1p: Annotated[
        bool,
        Option("Replace each value x by log(1 + x). A normalization takes its own logarithm instead.", False),
    ]
    log_returns: Annotated[bool, Option("Convert prices to log returns.", False)]
    most_variable: Annotated[
        int | None,
        Option(
            "Model only this many variables: those with the largest variance after any logarithm.", minimum=1
        ),
    ]
    halflife: Annotated[
        float | None,
        Option("Weight the samples exponentially: a weight halves with every this many later samples."),
    ]
    anomalies: Annotated[
        Literal["monthly", "daily", "harmonic", "daily-means"] | None,
        Option(
            "Subtract the seasonal cycle: the mean of each calendar month (monthly) or day (daily-means), or "
            "four annual harmonics (harmonic). daily takes the means from 30 years on, or else harmonics."
        ),
    ]
    detrend: Annotated[bool, Option("Subtract each variable's linear trend.", False)]
    missing: Annotated[
        Literal["error", "em", "pairwise", "mean", "drop"],
        Option(
            "How to handle missing values: raise an error, fit by expectation maximization, correlate each "
            "pair over its common samples, impute the mean, or drop incomplete samples.",
            "error",
        ),
    ]
    min_overlap: Annotated[
        int | None,
        Option(
            "With missing=pairwise, the minimum number of common samples for an edge. By default 30, or a "
            "third of the samples if that is less."
        ),
    ]
    correlation: Annotated[
        str,
        Option(
            "The correlation estimator: pearson, three that are based on ranks, or polychoric for variables "
            "with up to 10 ordered categories, which may be mixed with continuous ones.",
            "pearson",
            metavar="[pearson|normal-scores|spearman|kendall|polychoric]",
        ),
    ]
    n_effective: Annotated[
        float | Literal["auto"] | None,
        Option(
            "The effective sample size, or auto to estimate it from the autocorrelation. It replaces n in "
            "the noise floor, in EBIC and in standard errors."
        ),
    ]
    standardize: Annotated[
        bool | None,
        Option(
            "Solve on the correlation scale, to which alpha, the objective and the gap then refer. By "
            "default, samples are standardized and a covariance matrix is not."
        ),
    ]


class WeightingOptions(TypedDict, total=False):
    """Options that scale each pair's penalty by the standard error of its correlation."""

    weighting: Annotated[
        Literal["auto", "uniform", "correlation", "distance"],
        Option(
            "Penalize all pairs equally (uniform), strong correlations less (correlation), or both strong "
            "correlations and short edges less (distance). auto selects one if alpha is omitted, and is "
            "uniform otherwise.",
            "auto",
        ),
    ]
    min_weight: Annotated[
        float | None,
        Option(
            "The smallest penalty of a weighted fit, as a fraction of alpha. By default it is selected if "
            "alpha is omitted, and is 0.25 otherwise.",
            check=validation.check_fraction,
        ),
    ]
    weighting_distance: Annotated[
        float | None,
        Option(
            "With weighting=distance, the length below which an edge's penalty is reduced, in the units of "
            "max_distance. By default it is selected if alpha is omitted, and is otherwise the root mean "
            "square distance between the variables."
        ),
    ]


class PenaltyOptions(WeightingOptions, total=False):
    """Options that modify the penalty term."""

    penalize_diagonal: Annotated[
        bool, Option("Apply a scalar alpha to the diagonal of the precision matrix too.", False)
    ]
    distance_scale: Annotated[
        float | None, Option("Increase an edge's penalty by alpha for every this many km of its length.")
    ]
    max_distance: Annotated[
        float | None,
        Option(
            "Forbid edges longer than this: in km, or in coordinate units if there is no latitude and "
            "longitude."
        ),
    ]
    latent: Annotated[
        float | Literal["auto"] | None,
        Option("Fit latent factors with this trace penalty, mu, or auto to select it."),
    ]
    adaptive: Annotated[
        bool,
        Option("Refit with adaptive weights, which prune weak edges and shrink strong ones less.", False),
    ]


class SelectionOptions(TypedDict, total=False):
    """Options of the rules that select alpha."""

    alphas: Annotated[
        Any,
        Option(
            "The candidate alphas of a selection rule, such as 0.6,0.5,0.4.", check=validation.check_alphas
        ),
    ]
    max_degree: Annotated[
        float,
        Option(
            "The maximum mean degree of the graph that a selection rule may choose.",
            100.0,
            check=validation.make_positive_check(math.inf),
        ),
    ]
    refinements: Annotated[
        int, Option("The number of rounds that refine the grid of alphas around the best candidate.", 3)
    ]
    cv: Annotated[
        Any,
        Option(
            "For alpha=cv, the number of contiguous folds. In Python, also a scikit-learn splitter or a "
            "list of splits.",
            5,
        ),
    ]
    n_subsamples: Annotated[int, Option("For alpha=stars, the number of subsamples.", 20, minimum=2)]
    instability: Annotated[float, Option("For alpha=stars, the maximum mean edge instability.", 0.05)]
    ebic_gamma: Annotated[
        float,
        Option(
            "For alpha=ebic, the parameter gamma. Larger values select sparser graphs.",
            0.5,
            check=validation.make_positive_check(0.0),
        ),
    ]


class SolverOptions(TypedDict, total=False):
    """Options for the solver, its stopping criteria and the hierarchy of blocks."""

    tol: Annotated[
        float,
        Option(
            "The tolerance per variable: a fit has converged once its certified duality gap is at most tol "
            "* p.",
            1e-6,
        ),
    ]
    block_tol: Annotated[
        float,
        Option(
            "The duality gap tolerance per variable for the blocks, which only provide a warm start.", 1e-3
        ),
    ]
    # The API checks the name against `solvers/registry.py`. A stored result opens with any name.
    solver: Annotated[
        str,
        Option(
            "The solver. auto uses sweeps, and falls back to QUIC for any block that they cannot finish.",
            "auto",
            metavar="[auto|sweep|quic]",
        ),
    ]
    refine: Annotated[
        Literal["auto", "single", "divided", "spread"],
        Option(
            "Where the refinement runs: in one task (single), in one task per subdomain (divided), or on "
            "all workers together (spread).",
            "auto",
        ),
    ]
    levels: Annotated[
        int | None,
        Option(
            "The depth of the hierarchy of blocks, or 0 for no hierarchy. By default it is chosen "
            "automatically."
        ),
    ]
    n_clusters: Annotated[
        int | None,
        Option(
            "The number of clusters in each split of a block. By default it is chosen automatically.",
            minimum=2,
        ),
    ]
    screen: Annotated[
        bool,
        Option(
            "Split the problem into the connected components of the thresholded covariance, which is exact.",
            True,
        ),
    ]
    max_iter: Annotated[int, Option("The maximum number of iterations of each solve.", 1000, minimum=1)]
    time_limit: Annotated[
        float | None,
        Option(
            "The time limit in seconds, after which the best iterate so far is returned.",
            check=validation.check_seconds,
        ),
    ]
    n_threads: Annotated[
        int | None,
        Option("The number of threads per worker. By default, all of its cores are used.", minimum=1),
    ]
    random_state: Annotated[int, Option("The random seed for clustering and subsampling.", 0)]


class RunningOptions(TypedDict, total=False):
    """Options for the Dask client and for progress reporting."""

    client: Annotated[
        Any, Option("The Dask client. By default the current one, if any. False runs in this process.")
    ]
    progress: Annotated[
        bool | Listener | None, Option("Whether to show progress, or a callback that receives each event.")
    ]


class ExecutionOptions(RunningOptions, total=False):
    """The client and progress options, and those for the store."""

    store: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "The path or URL of a store for the result and checkpoints. Repeating an unfinished fit resumes "
            "it."
        ),
    ]
    overwrite: Annotated[bool, Option("Replace an existing result in the store.", False)]


class ComparisonOptions(SampleOptions, PreparationOptions, SolverOptions, RunningOptions):
    """The options of a comparison between groups."""


class QueryOptions(SampleOptions, RunningOptions):
    """The options of a computation on samples whose preprocessing a result defines."""


class ResamplingOptions(SampleOptions, EdgeListOptions, total=False):
    """The inputs of a bootstrap that a result does not store, and its seed."""

    random_state: Annotated[int, Option("The random seed of the resamples.", 0)]


class BootstrapOptions(ResamplingOptions, RunningOptions):
    """The options of a bootstrap."""


class ProblemOptions(SampleOptions, PreparationOptions, PenaltyOptions, SelectionOptions, SolverOptions):
    """The options that define and solve one problem from samples, without those for execution."""


class DataOptions(InputOptions, SampleOptions, PreparationOptions, SolverOptions, ExecutionOptions):
    """All options except those for the penalty and for the selection of alpha."""


class PathOptions(DataOptions, PenaltyOptions):
    """All options except those for the selection of alpha."""


class GroupsOptions(ComparisonOptions, WeightingOptions, ExecutionOptions):
    """The options of a joint fit: those of a comparison, the weighting, and those for the store."""


class FitOptions(PathOptions, SelectionOptions):
    """All options."""


class ReadingSettings(OptionValues):
    """The validated values of the reading options, one attribute per option, as in `Result.reading`.

    Examples
    --------
    >>> reading = ReadingSettings(period="1990:2000")
    >>> reading.period, reading.transpose
    (['1990', '2000'], False)
    """

    groups = (ReadingOptions,)

    def reject_unsupported(self, input_kind: str, *supported_names: str) -> None:
        """Raise `InputError` if an option outside `supported_names` is set, as it would have no effect."""
        unsupported_names = [name for name in self.get_non_defaults() if name not in supported_names]
        if unsupported_names:
            raise InputError(f"{format_list(unsupported_names)} cannot be used with {input_kind}.")


class Settings(OptionValues):
    """The validated preprocessing, penalty and solver options, one attribute each, as in `Result.settings`.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> settings = dcq.fit(dcq.datasets.chain(200, 5), 0.2, tol=1e-8).settings
    >>> settings.tol, settings.missing
    (1e-08, 'error')
    """

    groups = (PreparationOptions, PenaltyOptions, SolverOptions)

    @property
    def has_baseline(self) -> bool:
        """Whether preprocessing needs a pass over the samples before the covariance is computed."""
        depends_on_time = self.log_returns or self.anomalies or self.detrend or self.halflife
        return bool(depends_on_time or self.missing != "error")

    @property
    def is_normalized(self) -> bool:
        """Whether preprocessing removes each sample's size."""
        return self.normalization in ("depth", "clr")

    @property
    def is_weighted(self) -> bool:
        """Whether the penalty depends on the correlations. A `weighting` that is still "auto" is uniform."""
        return self.weighting in ("correlation", "distance")

    @property
    def needs_many_tasks(self) -> bool:
        """Whether `refine` rules out a refinement in a single task."""
        return self.refine in ("divided", "spread")
