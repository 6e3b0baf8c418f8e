"""Read GRIB through cfgrib, as a field whose samples are dated by their valid time."""

from collections import Counter
from typing import Any

from dcq_dask.core.errors import InputError, choose_name, import_optional
from dcq_dask.core.options import ReadingSettings
from dcq_dask.covariance.moments import CHUNK_ENTRIES
from dcq_dask.io.request import ReadRequest


def _open_datasets(file: str, time_keys: tuple[str, ...]) -> list[Any]:
    """Open one Dataset for each group of messages that share their grid, levels and times."""
    cfgrib = import_optional("cfgrib", "grib")
    options = {
        # An empty indexpath writes no .idx file. By default, cfgrib skips corrupt messages.
        "backend_kwargs": {"indexpath": "", "errors": "raise", "time_dims": time_keys},
        "decode_times": False,
        "decode_timedelta": False,
        "cache": False,
    }
    try:
        return [cfgrib.open_dataset(file, **options)]
    except cfgrib.DatasetBuildError:  # This alternative scans the file once for each parameter.
        return list(cfgrib.open_datasets(file, **options))


def _select_dataset(datasets: list[Any], variable: str | None, field_name: str | None) -> Any:
    """Return a Dataset of one variable. A name that repeats gets its level type, and then its step type."""
    fields = [field for dataset in datasets for field in dataset.data_vars.values()]
    names = [str(field.name) for field in fields]
    for key in ("GRIB_typeOfLevel", "GRIB_stepType", "GRIB_dataType"):
        counts = Counter(names)
        names = [
            f"{name}_{field.attrs.get(key)}" if counts[name] > 1 else name
            for name, field in zip(names, fields, strict=True)
        ]
    selected = choose_name(field_name if field_name in names else variable, names, "variables", "variable")
    return fields[names.index(selected)].to_dataset(name=selected)


def _index_by_valid_time(data: Any) -> Any:
    """Replace the start time and the step with `valid_time`, as the dimension `time`."""
    if data["valid_time"].ndim:
        data = data.swap_dims({data["valid_time"].dims[0]: "valid_time"})
    else:
        data = data.expand_dims("valid_time")
    return data.drop_vars(["time", "step"], errors="ignore").rename(valid_time="time")


def read_grib(file: str, reading: ReadingSettings, request: ReadRequest) -> Any:
    """Return the selected field, lazily. `time_dimension="valid_time"` merges start times and steps."""
    from dcq_dask.io.fields import select_field

    merges_steps = reading.time_dimension == "valid_time"
    try:
        datasets = _open_datasets(file, ("valid_time",) if merges_steps else ("time", "step"))
    except Exception as error:
        raise InputError(
            f"Cannot read {file} as GRIB: {str(error).rstrip('.')}. If the file is intact, you can convert "
            "it to NetCDF with `grib_to_netcdf -o out.nc in.grib` or `cdo -f nc copy in.grib out.nc`."
        ) from None
    dataset = _select_dataset(datasets, reading.variable, request.field_name)
    point_count = next(iter(dataset.data_vars.values())).attrs["GRIB_numberOfPoints"]
    if reading.time_dimension in (None, "time", "step", "valid_time") and dataset["valid_time"].ndim < 2:
        dataset = _index_by_valid_time(dataset)
        reading = reading.with_options(time_dimension=None)
    field = select_field(dataset, reading, request)
    if "valid_time" in field.coords and field["valid_time"].dims == ("time",):  # `select` chose one step.
        field = _index_by_valid_time(field)
    # cfgrib decodes whole messages before it crops them, so the chunk size follows the full grid.
    return field.chunk({"time": max(CHUNK_ENTRIES // point_count, 1)})
