"""Queries that apply a fitted model to data and label the output like the input."""
