"""Validation, function signatures and records of values, all derived from the declarations in `options`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, wraps
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, ClassVar, Literal, Self, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from dcq_dask.core.errors import format_list
from dcq_dask.core.validation import check_choice, check_count, check_positive

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """The metadata of one keyword, declared as `Annotated[type, Option(...)]` in a TypedDict.

    Without a `check`, the type determines the valid values: a float must be positive, an int at least
    `minimum`, and a Literal one of its choices.
    """

    help: str  # Shown in the docstring and by `--help`.
    default: Any = None
    minimum: int = 0
    check: Callable[[str, Any], Any] | None = None  # A validator from `validation`.
    metavar: str | None = None  # The placeholder that `--help` shows for the value.
    annotation: Any = Any  # The declared type. `get_declared_options` sets it.

    @property
    def types(self) -> tuple[Any, ...]:
        """The members of a union annotation other than None, or else the annotation alone."""
        if get_origin(self.annotation) not in (Union, UnionType):
            return (self.annotation,)
        return tuple(member for member in get_args(self.annotation) if member is not NoneType)

    @property
    def choices(self) -> tuple[Any, ...]:
        """The values of a bool or Literal type. Empty for other types."""
        if self.types == (bool,):
            return (True, False)
        literals = (get_args(member) for member in self.types if get_origin(member) is Literal)
        return next(literals, ())

    @property
    def type_description(self) -> str:
        """The accepted values and the default, as in a numpydoc parameter: `float, default 1e-06`."""
        names = [
            "{" + ", ".join(map(repr, get_args(member))) + "}"
            if get_origin(member) is Literal
            else member.__name__
            for member in self.types
            if member is not Any
        ]
        default = "optional" if self.default in (None, {}) else f"default {self.default!r}"
        return ", ".join(filter(None, [" or ".join(names), default]))

    def validate(self, name: str, value: Any) -> Any:
        """Return the normalized `value`, or the default if it is None. Raise `InputError` if invalid."""
        if value is None or value is self.default:
            return self.default
        if self.check:
            return self.check(name, value)
        if self.choices and (isinstance(value, str) or float not in self.types):
            return check_choice(name, value, self.choices)
        if float in self.types:
            return check_positive(name, value)
        if self.types == (int,):
            return check_count(name, value, self.minimum)
        return value


@cache
def get_declared_options(*groups: Any) -> dict[str, Option]:
    """Return the options that the TypedDicts `groups` declare, by name."""
    options = {}
    for group in groups:
        for name, hint in get_type_hints(group, include_extras=True).items():
            options[name] = replace(hint.__metadata__[0], annotation=hint.__origin__)
    return options


class OptionValues(SimpleNamespace):
    """A record with one validated attribute for each option of the TypedDicts in `groups`.

    The constructor uses the default of every omitted option, and ignores keywords of other groups.
    """

    groups: ClassVar[tuple[Any, ...]]

    def __init__(self, **values: Any) -> None:
        options = get_declared_options(*self.groups)
        validated = {name: option.validate(name, values.get(name)) for name, option in options.items()}
        super().__init__(**validated)

    def with_options(self, keywords: Mapping[str, Any] = {}, **changes: Any) -> Self:
        """Return a copy with `changes` applied, and those `keywords` that belong to `groups`."""
        options = get_declared_options(*self.groups)
        updates = {name: value for name, value in keywords.items() if name in options} | changes
        validated = {name: options[name].validate(name, value) for name, value in updates.items()}
        copy = type(self).__new__(type(self))
        vars(copy).update(vars(self) | validated)
        return copy

    def get_non_defaults(self) -> dict[str, Any]:
        """Return the values that differ from their defaults, by option name."""
        values = vars(self)
        non_defaults = {}
        for name, option in get_declared_options(*self.groups).items():
            value = values[name]
            # A value whose default is None may be an array, so it is compared only by identity.
            if value is not option.default and (option.default is None or value != option.default):
                non_defaults[name] = value
        return non_defaults


def expand_signature(function: Function) -> Function:
    """Decorate a function that ends in `**options: Unpack[Group]`, so that it names each option.

    The options appear in the signature and in an "Other Parameters" section of the docstring. An unknown
    keyword raises `TypeError`.
    """
    signature = inspect.signature(function)
    *named_parameters, options_parameter = signature.parameters.values()
    options = get_declared_options(*get_args(options_parameter.annotation))
    valid_names = options.keys() | {parameter.name for parameter in named_parameters}

    @wraps(function)
    def call_checked(*arguments: Any, **keywords: Any) -> Any:
        unknown_names = sorted(keywords.keys() - valid_names)
        if unknown_names:
            raise TypeError(f"{function.__name__}() has no keyword {format_list(map(repr, unknown_names))}.")
        return function(*arguments, **keywords)

    option_parameters = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=option.annotation
        )
        for name, option in options.items()
    ]
    vars(call_checked)["__signature__"] = signature.replace(parameters=named_parameters + option_parameters)
    entries = "".join(
        f"\n{name} : {option.type_description}\n    {option.help}" for name, option in options.items()
    )
    call_checked.__doc__ = f"{inspect.getdoc(function)}\n\nOther Parameters\n----------------{entries}"
    return cast(Function, call_checked)
