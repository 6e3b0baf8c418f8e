"""Distributed block descent (`refine="spread"`): multicolor sweeps with one shard of W per worker.

A shard is a range of W's columns in a Dask actor. The range follows the spectral clusters, so most inputs of
a lasso are local. For each color, the workers fetch the remote entries of their working sets, share β, and
exchange 16-bit increments. A sweep sends about 3 bytes for each entry of W between two shards.

If a worker is lost, all of W restarts from the edges found so far. The lost shard's diagonal block has no
copy, and no inexpensive replacement for it is certain to keep W positive definite.
"""
