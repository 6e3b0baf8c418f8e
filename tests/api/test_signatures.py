"""The public signatures, flags and docstrings are complete."""

import inspect

import pytest

import dcq_dask as dcq
from dcq_dask.core.option_schema import get_declared_options
from dcq_dask.core.options import ExecutionOptions, FitOptions
from tests.conftest import run_command

FUNCTION_NAMES = [name for name in dcq.__all__ if inspect.isfunction(getattr(dcq, name))]
CLASS_NAMES = [
    name
    for name in dcq.__all__
    if inspect.isclass(getattr(dcq, name)) and not issubclass(getattr(dcq, name), Exception)
]


def get_docstring_section(name, title):
    """Return the text that follows the numpydoc heading `title`, or "" if `name` has no such section."""
    docstring = inspect.cleandoc(getattr(dcq, name).__doc__ or "")  # Unlike getdoc, this inherits nothing.
    return docstring.partition(f"\n{title}\n{'-' * len(title)}\n")[2]


@pytest.mark.parametrize("name", FUNCTION_NAMES + CLASS_NAMES)
def test_public_docstring_has_example_and_return_value(name):
    assert ">>> " in get_docstring_section(name, "Examples")
    if name in FUNCTION_NAMES and inspect.signature(getattr(dcq, name)).return_annotation is not None:
        assert get_docstring_section(name, "Returns")


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_every_keyword_is_named_and_typed(name):
    for parameter in inspect.signature(getattr(dcq, name)).parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty


def test_every_option_is_a_flag():
    help_text = run_command("fit", "--help").output
    for name in get_declared_options(FitOptions).keys() - get_declared_options(ExecutionOptions).keys():
        assert "--" + name.replace("_", "-").removesuffix("s") in help_text


def test_error_names_misspelled_keyword(samples):
    with pytest.raises(TypeError, match="'tolerance'"):
        dcq.fit(samples, 0.3, tolerance=1e-3)
