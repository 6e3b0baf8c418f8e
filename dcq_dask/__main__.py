"""The entry point of `python -m dcq_dask`, which is equivalent to the `dcq` command."""

from dcq_dask.cli.commands import main

if __name__ == "__main__":
    main()
