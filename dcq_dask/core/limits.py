"""Input size limits, proportional to the available memory. Each is checked before the allocation."""

from typing import NamedTuple

from dcq_dask.core import resources
from dcq_dask.core.errors import TooLargeError

# This much memory is assumed to exist, because querying the limit takes longer than reading a small input.
MIN_MEMORY_BYTES = 1e9


class Limit(NamedTuple):
    """An upper bound on one measure of input size: the memory limit divided by `bytes_per_unit`."""

    unit: str  # The plural noun that the error message uses.
    bytes_per_unit: float
    hint: str  # Completes the sentence "Provide more memory, or ...".

    def is_allowed(self, amount: float) -> bool:
        """Return whether `amount` units are within the limit."""
        required_bytes = amount * self.bytes_per_unit
        return required_bytes <= MIN_MEMORY_BYTES or required_bytes <= resources.get_memory_limit()

    def check_size(self, amount: float, subject: str) -> None:
        """Raise `TooLargeError` if `amount` exceeds the limit. The message starts with `subject`."""
        if not self.is_allowed(amount):
            memory = max(resources.get_memory_limit(), MIN_MEMORY_BYTES)
            raise TooLargeError(
                f"{subject} has at least {amount:,} {self.unit}, and with {memory / 1e9:.1f} GB of memory "
                f"the limit is {int(memory / self.bytes_per_unit):,}. Provide more memory, or {self.hint}."
            )


_STREAMING_HINT = "save it as NetCDF or Zarr, which is read in chunks"

VARIABLES = Limit(
    "variables", 2048, "select fewer variables, as with --region or --select (in Python, region=)"
)
AXIS = Limit("values along one dimension or coordinate", 256, "split or downsample that dimension")
STREAMED_SAMPLES = Limit("samples", 8, "pass fewer samples")
STREAMED_VALUES = Limit("values", 1 / 64, "select fewer values, as with --period or --region")
DENSE_VALUES = Limit("values", 32, f"pass fewer variables, or {_STREAMING_HINT}")
LOADED_BYTES = Limit("bytes to be read at once", 1.25, "store or open it in smaller chunks")
TEXT_BYTES = Limit("bytes of text", 16, _STREAMING_HINT)
LINE_BYTES = Limit("bytes in one line", 256, "check that it is a table, with a line for each row")
TEXT_CELLS = Limit("cells", 64, _STREAMING_HINT)
OBJECT_CELLS = Limit("cells", 256, "remove the rows and columns that are not needed, even empty ones")
EDGES = Limit("rows", 1024, "list fewer edges")
