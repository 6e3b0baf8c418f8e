"""Scaling benchmarks on large fields: measured time and memory, and the projected memory."""
