"""Check the manual's text against the code. `make docs` checks the links within the site."""

import ast
import inspect
import re
import shlex

import pytest
from markdown.extensions.toc import slugify

import dcq_dask as dcq
from dcq_dask.cli.commands import main
from workflows.manual.pages import DOCS_DIRECTORY, list_code_blocks

MAX_WORD_COUNT = 20_000
REPOSITORY = DOCS_DIRECTORY.parent
PAGES = [REPOSITORY / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]


def list_calls():
    """Return the calls such as `dcq.fit(...)` and `result.impute(...)` in the pages, with their functions."""
    owners = {"dcq": dcq, "result": dcq.Result}
    sources = [source for page in PAGES for source in list_code_blocks(page, "python")]
    sources += [
        source
        for page in PAGES
        for source in re.findall(r"`((?:dcq|result)\.\w+\([^`]*\))`", page.read_text())
    ]
    return [
        (getattr(owners[node.func.value.id], node.func.attr), node)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and re.fullmatch(r"(dcq|result)\.\w+", ast.unparse(node.func))
    ]


def test_manual_is_within_its_word_limit():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MAX_WORD_COUNT


def test_documented_calls_use_existing_keywords():
    calls = list_calls()
    assert len(calls) > 50
    for function, call in calls:
        keywords = {keyword.arg for keyword in call.keywords} - {None}
        assert keywords <= inspect.signature(function).parameters.keys(), ast.unparse(call)


def test_documented_commands_use_existing_flags():
    text = "\n".join(page.read_text().replace("\\\n", "") for page in PAGES)
    commands = re.findall(r"(?:^|`|# )dcq (\w+)([^`#\n]*)", text, re.MULTILINE)
    assert len(commands) > 20
    for name, arguments in commands:
        valid_flags = {flag for parameter in main.commands[name].params for flag in parameter.opts}
        assert {word for word in shlex.split(arguments) if word.startswith("--")} <= valid_flags, name


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_resolve(name):
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", (REPOSITORY / name).read_text())
    assert links
    for path, anchor in links:
        assert (REPOSITORY / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (REPOSITORY / path).read_text(), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings], path


def test_reference_lists_every_public_name():
    text = "".join(page.read_text() for page in DOCS_DIRECTORY.glob("reference/*.md"))
    documented_names = set(re.findall(r"^::: dcq_dask\.(\w+)$", text, re.MULTILINE))
    assert documented_names == {*dcq.__all__, "PortfolioCovariance"}


@pytest.mark.parametrize("result_type", [dcq.Result, dcq.Joint, dcq.AlphaPath, dcq.Bootstrap, dcq.Comparison])
def test_every_public_attribute_has_a_description(result_type):
    described_fields = re.findall(r"^(\w+) : .*\n    \S", inspect.getdoc(result_type), re.MULTILINE)
    assert set(described_fields) == result_type.__dataclass_fields__.keys()
    for name, member in inspect.getmembers(result_type, lambda member: hasattr(member, "__get__")):
        is_defined_here = getattr(member, "__module__", "dcq_dask").startswith("dcq_dask")
        assert name.startswith("_") or not is_defined_here or inspect.getdoc(member), name
