"""The objects that fits return, and the queries that a fitted model answers."""
