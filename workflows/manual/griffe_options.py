"""A Griffe extension that documents the options, whose descriptions are not docstrings.

Each option is described once, under the TypedDict that declares it. A function with `**options` links there.
"""

import inspect

import griffe

from dcq_dask.core import options
from dcq_dask.core.option_schema import Option, get_declared_options


def collect_declarations() -> dict[str, tuple[str, Option]]:
    """Return, by each option's name, the dotted path of its first declaration, and the option."""
    declarations: dict[str, tuple[str, Option]] = {}
    fit_options = get_declared_options(options.FitOptions)
    for group_name, group in vars(options).items():  # In source order, so a base precedes its subclasses.
        for name in getattr(group, "__optional_keys__", ()):
            declarations.setdefault(name, (f"{options.__name__}.{group_name}.{name}", fit_options[name]))
    return declarations


DECLARATIONS = collect_declarations()


class OptionsExtension(griffe.Extension):
    """Adds docstrings to the options, and a list of them to each function that `expand_signature` wraps."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        path, option = DECLARATIONS.get(attr.name, (None, None))
        if attr.path == path:
            attr.docstring = griffe.Docstring(f"`{option.type_description}`\n\n{option.help}", parent=attr)
            attr.annotation = None
            attr.labels.clear()
            attr.parent.docstring = None  # The page's headings replace the groups' descriptions.

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if not any(decorator.callable_path.endswith("expand_signature") for decorator in func.decorators):
            return
        parameters = inspect.signature(griffe.dynamic_import(func.path)).parameters
        links = [f"[`{name}`][{DECLARATIONS[name][0]}]" for name in parameters if name not in func.parameters]
        section = (
            f"\n\nOther Parameters\n----------------\n**{func.parameters[-1].name}\n    {', '.join(links)}"
        )
        before, separator, after = func.docstring.value.partition("\n\nReturns\n")
        func.docstring.value = before + section + separator + after
