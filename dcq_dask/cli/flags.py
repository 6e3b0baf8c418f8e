"""Click options and arguments that the commands share. Most are generated from `core/options.py`."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from dcq_dask.core.option_schema import Option, get_declared_options
from dcq_dask.core.options import SampleOptions

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
_EXISTING_FILE = click.Path(exists=True, dir_okay=False)


def _combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators`, with the first on top."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


def parse_assignments(
    _context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, str] | None:
    """Convert the NAME=VALUE strings of a repeated flag to a dict, or to None if there are none."""
    if not all("=" in value for value in values):
        raise click.BadParameter("write it as NAME=VALUE, such as level=500.")
    return dict(value.split("=", 1) for value in values) or None


def _parse_inputs(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    """Return the files by field or group name if every INPUT is NAME=FILE, and otherwise `values` unchanged.

    An argument that is an existing path is never split at "=".
    """
    files_by_name: dict[str, list[str]] = {}
    for value in values:
        match = re.fullmatch(r"(\w+)=(.+)", value)
        if not match or os.path.exists(value):
            return values
        files_by_name.setdefault(match[1], []).append(match[2])
    return files_by_name


def parse_number_or_string(value: str) -> float | str:
    """Convert `value` to a float if possible. Otherwise return it unchanged, for the library to validate."""
    with suppress(ValueError):
        return float(value)
    return value


# Click settings for the flags that accept fewer or different values than the library's keywords.
_FLAG_OVERRIDES: dict[str, dict[str, Any]] = {
    "select": {"multiple": True, "callback": parse_assignments},
    "covariance": {"is_flag": True, "help": "INPUT is a covariance or correlation matrix."},
    "prior": {"type": _EXISTING_FILE},
    "forbidden": {"type": _EXISTING_FILE},
    "cv": {"type": int},
}


def make_flag(name: str, option: Option) -> Decorator:
    """Return the click option for the library keyword `name`.

    An omitted flag has the value None or (), so that the library applies its own default.
    """
    flag = "--" + name.replace("_", "-")
    default_text = f" [default: {option.default}]" if option.default not in (None, False, {}) else ""
    settings: dict[str, Any] = {"help": option.help + default_text, "metavar": option.metavar}
    if option.types == (bool,):
        if option.default is not False:
            flag += f"/--no-{flag[2:]}"
        settings |= {"is_flag": True, "default": None}
    elif list[str] in option.types:
        # A repeatable flag with a plural name, such as --columns, is also accepted in the singular.
        aliases = dict.fromkeys([flag.removesuffix("s"), flag])
        return click.option(*aliases, name, multiple=True, **settings)
    elif float in option.types and option.choices:
        settings |= {"type": parse_number_or_string, "metavar": "NUMBER|auto"}
    elif option.choices:
        settings["type"] = click.Choice(option.choices)
    elif option.types in ((int,), (float,)):
        settings["type"] = option.types[0]
    settings |= _FLAG_OVERRIDES.get(name, {})
    return click.option(flag, name, **settings)


def make_flags(*option_groups: Any) -> Decorator:
    """Return a decorator that adds a flag for each option in the TypedDicts `option_groups`."""
    options = get_declared_options(*option_groups)
    return _combine_decorators(*(make_flag(name, option) for name, option in options.items()))


def drop_unset_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return `flags` without those that the user omitted."""
    return {name: value for name, value in flags.items() if value not in (None, ())}


overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it already exists.")
input_argument = click.argument("files", metavar="INPUT...", nargs=-1, required=True, callback=_parse_inputs)
sample_metadata_options = _combine_decorators(
    *(make_flag(name, get_declared_options(SampleOptions)[name]) for name in ("confounds", "sample_weight"))
)
cluster_options = _combine_decorators(
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        help="The address of a running Dask scheduler. [default: from Dask's configuration, or else run on "
        "this machine]",
    ),
    click.option("--scheduler-file", metavar="FILE", help="The scheduler file of a running Dask scheduler."),
    click.option("--tls-ca-file", type=_EXISTING_FILE, help="The cluster's TLS certificate authority file."),
    click.option("--tls-cert", type=_EXISTING_FILE, help="The client's TLS certificate."),
    click.option("--tls-key", type=_EXISTING_FILE, help="The private key of the client's TLS certificate."),
)
