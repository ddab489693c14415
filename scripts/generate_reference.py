"""Print the API reference as Markdown, generated from the docstrings. `make docs` saves it as docs/reference.md."""

import inspect
import re
from pathlib import Path

import griffe
import griffe2md

import adjudge
import adjudge.expressions
import adjudge.testing

HEADER = """\
# API reference

<!-- Generated from the docstrings by `make docs`. Do not edit. -->

[The API overview](api.md) lists these names by task. A module-level function such as `decide` calls the
[`Judge`](#judge) method of the same name, whose entry documents the parameters of both.
"""
RENDER_CONFIG = {
    "heading_level": 3,
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_object_full_path": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "summary": False,
}
# griffe2md links every type to an anchor, although most types have no entry on this page.
TYPE_LINK_PATTERN = re.compile(r"\[([^\[\]]+)\]\(#[^)]*\)")
# griffe2md labels a type parameter with its owner, as in `Decided[T]` for `T`.
TYPE_PARAMETER_LINK_PATTERN = re.compile(r"\[\w+\[(\w+)\]\]\(#[^)]*\)")


def list_expression_classes() -> list[str]:
    """Return the names of the expression classes that `given` and `each` return, which users never import."""
    classes = inspect.getmembers(adjudge.expressions, inspect.isclass)
    return [name for name, value in classes if issubclass(value, adjudge.expressions.Expression) and name[0] != "_"]


def declare_exported_methods(module: griffe.Module) -> None:
    """Replace each attribute that exports a `Judge` method with a function, so that its entry has a signature."""
    for name in module.attributes.keys() & module["Judge"].functions.keys():
        parameters = griffe.Parameters(*list(module["Judge"][name].parameters)[1:])
        module.set_member(name, griffe.Function(name, parameters=parameters, docstring=module[name].docstring))


def render_reference() -> str:
    search_path = Path(adjudge.__file__).parents[1]
    package = griffe.load("adjudge", search_paths=[search_path], docstring_parser="google", resolve_aliases=True)
    declare_exported_methods(package["judge"])
    sections = [
        ("`adjudge`", package, adjudge.__all__),
        ("Expressions", package["expressions"], list_expression_classes()),
        ("Sentences", package["rules.builders"], ["Sentence"]),
        ("`adjudge.testing`", package["testing"], adjudge.testing.__all__),
    ]
    parts = [HEADER]
    for title, module, names in sections:
        # The classes that users never import list each method once, under the class that defines it.
        config = RENDER_CONFIG | {"inherited_members": title.startswith("`")}
        parts.append(f"## {title}")
        parts += [griffe2md.render_object_docs(module[name], config) for name in sorted(names, key=str.lower)]
    text = TYPE_LINK_PATTERN.sub(r"\1", TYPE_PARAMETER_LINK_PATTERN.sub(r"\1", "\n\n".join(parts)))
    return re.sub(r"\n\s*\n", "\n\n", text).strip() + "\n"


if __name__ == "__main__":
    print(render_reference(), end="")
