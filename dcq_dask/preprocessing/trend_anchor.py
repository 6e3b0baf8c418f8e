"""Locating samples without dates on a trend that was fitted against the row number.

Explicit numeric row labels locate a sample directly. Row numbers do not, because new samples are numbered
from 0 as the training samples were. They are accepted only where the values show that the rows are the
training rows. For that the fit keeps a few probes: a cell's position, and an 8-bit checksum of its value.
"""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.preprocessing.metadata import SampleMetadata

MAX_PROBES = 512
MIN_MATCHED_PROBES = 4
MIN_MATCHED_FRACTION = 0.9  # A few values may have been edited, or rounded across a bin's edge.
BINS_PER_RANGE = 1009.0
BIN_OFFSET = 0.3183  # Keeps round numbers away from the bins' edges.


def _compute_checksums(values: Floats, bin_widths: Floats) -> Floats:
    return np.floor(values / bin_widths + BIN_OFFSET) % 256


def select_probes(values: Floats, row_offsets: Floats) -> Floats:
    """Return rows of (row offset, column, bin width, checksum) for some cells of the training samples.

    Cells at their column's minimum are skipped, since in sparse data they would match by chance.
    """
    rng = np.random.default_rng(0)
    cells = rng.choice(values.size, min(values.size, 32 * MAX_PROBES), replace=False)
    rows, columns = np.divmod(cells, values.shape[1])
    minimums = np.fmin.reduce(values)[columns]
    bin_widths = (np.fmax.reduce(values)[columns] - minimums) / BINS_PER_RANGE
    cell_values = values[rows, columns]
    usable = np.flatnonzero((cell_values > minimums) & np.isfinite(bin_widths))[:MAX_PROBES]
    checksums = _compute_checksums(cell_values[usable], bin_widths[usable])
    return np.column_stack([row_offsets[rows[usable]], columns[usable], bin_widths[usable], checksums])


class TrendAnchor(NamedTuple):
    """How row labels and row numbers relate to offsets, in rows, from the trend's origin."""

    row_offsets: Floats  # Of the training samples.
    probes: Floats  # From `select_probes`.
    index_origin: float  # The row label at offset 0.
    index_step: float  # The increase of the label per row. 0 if the labels are not evenly spaced.
    has_index: bool  # False if the training samples were an unlabeled array.

    @staticmethod
    def from_metadata(metadata: SampleMetadata, probes: Floats) -> "TrendAnchor":
        """Return the anchor for the training samples' `metadata`, with `probes` from `select_probes`."""
        offsets = metadata.unit * metadata.elapsed
        labels = metadata.row_index
        step = float(labels[-1] - labels[0]) / (float(offsets[-1] - offsets[0]) or 1.0)
        origin = float(labels[0] - step * offsets[0])
        is_even = np.abs(origin + step * offsets - labels).max() <= 1e-3 * abs(step)
        return TrendAnchor(offsets, probes, origin, step if is_even else 0.0, metadata.index_kind != "none")

    def _convert_labels(self, metadata: SampleMetadata) -> Floats:
        """Return the offsets, in rows, that the samples' numeric row labels correspond to."""
        return (metadata.row_index - self.index_origin) / self.index_step

    def get_labeled_offsets(self, metadata: SampleMetadata) -> Floats | None:
        """Return the samples' offsets if their row labels determine them."""
        is_determined = metadata.index_kind == "explicit" and self.has_index and self.index_step
        return self._convert_labels(metadata) if is_determined else None

    def list_candidate_offsets(self, metadata: SampleMetadata) -> list[Floats]:
        """Return the offsets that the samples would have if they were, or included, the training rows."""
        candidates = [self.row_offsets] if len(metadata.elapsed) == len(self.row_offsets) else []
        return [*candidates, self._convert_labels(metadata)] if self.index_step else candidates

    def matches_probes(self, values: Floats, offsets: Floats) -> bool:
        """Return whether the samples, placed at these offsets, have the training samples' values."""
        probe_offsets, columns, bin_widths, checksums = self.probes.T
        order = np.argsort(offsets)
        rows = order[np.searchsorted(offsets[order], probe_offsets - 0.25).clip(max=len(order) - 1)]
        probed_values = values[rows, columns.astype(int)]
        is_probed = (np.abs(offsets[rows] - probe_offsets) < 0.25) & np.isfinite(probed_values)
        matches = _compute_checksums(probed_values[is_probed], bin_widths[is_probed]) == checksums[is_probed]
        return bool(matches.sum() >= max(MIN_MATCHED_PROBES, MIN_MATCHED_FRACTION * len(matches)))
