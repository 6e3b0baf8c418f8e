"""Hypothesis tests: debiased estimates of the precision matrix, and permutation tests between groups."""
