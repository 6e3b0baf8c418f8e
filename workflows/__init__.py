"""Runnable benchmarks and studies, which produce the measurements in the documentation."""
