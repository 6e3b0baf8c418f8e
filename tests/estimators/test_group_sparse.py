"""The group-sparse estimators, with nilearn as the oracle."""

import numpy as np
import pandas as pd
import pytest
from nilearn import connectome

import dcq_dask as dcq

SUBJECTS = [dcq.datasets.chain(sample_count, 5, seed=sample_count) for sample_count in (40, 60, 90)]
TIGHT_TOLERANCES = {"tol": 1e-10, "max_iter": 500}
TIGHT_CV_TOLERANCES = TIGHT_TOLERANCES | {
    "cv": 2,
    "early_stopping": False,
    "tol_cv": 1e-9,
    "max_iter_cv": 500,
}


def assert_same_attributes(actual, expected):
    for name, value in vars(expected).items():
        if name.endswith("_"):
            assert isinstance(value, type(getattr(actual, name))), name
            assert np.shape(getattr(actual, name)) == np.shape(value), name
            if name != "memory_":
                atol = 1e-4 * np.abs(value).max() if name in ("precisions_", "cv_scores_") else 0
                np.testing.assert_allclose(getattr(actual, name), value, atol=atol, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("subjects", [SUBJECTS, [10 * subject for subject in SUBJECTS], SUBJECTS[0]])
def test_fit_matches_nilearn(subjects):
    actual, expected = (
        module.GroupSparseCovariance(**TIGHT_TOLERANCES).fit(subjects) for module in (dcq, connectome)
    )
    assert_same_attributes(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.1, 1, 10, np.arange(1, 6)])
@pytest.mark.parametrize("grid", [{"alphas": [0.03, 1.0, 0.3]}, {"n_refinements": 2}])
def test_cross_validation_matches_nilearn(factor, grid):
    subjects = [factor * subject for subject in SUBJECTS]
    actual, expected = (
        module.GroupSparseCovarianceCV(**grid, **TIGHT_CV_TOLERANCES).fit(subjects)
        for module in (dcq, connectome)
    )
    assert_same_attributes(actual, expected)


def test_smallest_alpha_wins_score_tie():
    for module in (dcq, connectome):
        assert module.GroupSparseCovarianceCV([9.0, 5.0, 3.0], cv=2).fit(SUBJECTS).alpha_ == 3.0


@pytest.mark.parametrize("columns", [list("vwxyz"), range(5)])
@pytest.mark.parametrize(
    "estimator", [dcq.GroupSparseCovariance(), dcq.GroupSparseCovarianceCV([0.5, 0.05], cv=2)]
)
def test_subjects_are_aligned_by_column_name(estimator, columns):
    tables = [pd.DataFrame(subject, columns=columns) for subject in SUBJECTS]
    expected = estimator.fit(SUBJECTS).precisions_, estimator.covariances_
    estimator.fit([tables[0], tables[1].iloc[:, ::-1], tables[2].iloc[:, [2, 0, 4, 1, 3]]])
    np.testing.assert_allclose((estimator.precisions_, estimator.covariances_), expected, atol=1e-8)
    with pytest.raises(dcq.InputError, match="columns of subject 1"):
        estimator.fit([tables[0].add_prefix("a"), tables[1].add_prefix("b")])
