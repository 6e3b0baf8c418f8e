"""Covariance estimators, and the `Estimate` that they compute from preprocessed samples."""
