"""Tools that build the manual: its API reference, and the figures of its tutorials."""
