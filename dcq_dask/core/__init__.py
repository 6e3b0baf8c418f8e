"""Utilities that every layer uses: errors, events, options, threads and memory limits."""
