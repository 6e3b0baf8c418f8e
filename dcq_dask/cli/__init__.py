"""The `dcq` command line."""
