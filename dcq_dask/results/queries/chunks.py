"""Apply a query to a Dask array of samples, one chunk of rows at a time."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, as_floats
from dcq_dask.core.threads import limit_blas_threads
from dcq_dask.preprocessing.metadata import SampleBatch


def _apply_to_chunk(
    function: Callable[..., Floats],
    template: SampleBatch,
    values: Floats,
    *row_arrays: Floats,
    block_info: Any,
) -> Floats:
    rows = slice(*block_info[None]["array-location"][0])
    batch = template._replace(
        values=as_floats(values), metadata=template.metadata and template.metadata.take(rows)
    )
    with limit_blas_threads():
        return function(batch, *row_arrays)


def map_chunks(
    name: str, function: Callable[..., Floats], batch: SampleBatch, width: int, *row_arrays: Any
) -> Any:
    """Return the lazy array of `function(chunk, *rows)` over the chunks of `batch`, with `width` columns.

    Each of `row_arrays` has one row per sample. `function`, with the model that it holds, is a single node of
    the graph, so a cluster sends it to each worker once.
    """
    import dask
    import dask.array as da

    token = uuid.uuid4().hex
    row_chunks = da.asarray(batch.values).chunks[0]
    return da.map_blocks(
        _apply_to_chunk,
        dask.delayed(function, name=f"model-{token}", traverse=False),
        dask.delayed(batch._replace(values=np.empty(0)), name=f"metadata-{token}", traverse=False),
        batch.values,
        *(da.asarray(array).rechunk((row_chunks, -1)) for array in row_arrays),
        name=f"{name}-{token}",
        chunks=(row_chunks, (width,)),
        meta=np.empty((0, 0)),
    )
