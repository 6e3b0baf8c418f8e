"""The public functions, which convert their arguments to a `Job` and run it with an executor and a store."""
