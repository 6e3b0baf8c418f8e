"""Readers for binary formats, each built on that format's library."""
