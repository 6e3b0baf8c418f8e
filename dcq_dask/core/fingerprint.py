"""The SHA-256 fingerprint of an input, which does not depend on how its rows are chunked."""

import hashlib

import numpy as np

from dcq_dask.core.arrays import Floats, as_floats


def compute_row_digests(values: Floats) -> bytes:
    """Return the concatenated SHA-256 digests of the rows, as float64."""
    return b"".join(hashlib.sha256(np.ascontiguousarray(as_floats(row)).data).digest() for row in values)


def combine_digests(digests: bytes) -> str | None:
    """Return the fingerprint of these row digests, or None if there are none."""
    return hashlib.sha256(digests).hexdigest() if digests else None
