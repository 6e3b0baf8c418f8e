"""Whole jobs: `run.py` has the sequence that single fits, joint fits and paths share."""
