"""ruff checks the sections of multi-line docstrings. These tests require such a docstring of the public API."""

import dataclasses
import inspect
import re
from annotationlib import Format

import pytest

import adjudge
import adjudge.expressions
import adjudge.testing


def get_public_objects():
    """Return the exported objects, and the expression classes that `given` and `each` return."""
    exports = [getattr(module, name) for module in (adjudge, adjudge.testing) for name in module.__all__]
    classes = [value for value in vars(adjudge.expressions).values() if inspect.isclass(value)]
    return exports + [value for value in classes if issubclass(value, adjudge.expressions.Expression)]


def iter_public_callables():
    for value in get_public_objects():
        if inspect.isfunction(value):
            yield value
        elif inspect.isclass(value):
            yield value
            for name, member in inspect.getmembers(
                value, lambda attribute: callable(attribute) and inspect.isroutine(attribute)
            ):
                if not name.startswith("_") and (getattr(member, "__module__", "") or "").startswith("adjudge"):
                    yield member


def get_parameters(value):
    if inspect.isclass(value):
        if dataclasses.is_dataclass(value) or not inspect.isfunction(value.__init__):
            return []
        value = value.__init__
    if not value.__module__.startswith("adjudge"):
        return []
    parameters = inspect.signature(value, annotation_format=Format.STRING).parameters.values()
    return [parameter for parameter in parameters if parameter.name not in ("self", "cls")]


PUBLIC_CALLABLES_BY_NAME = {f"{value.__module__}.{value.__qualname__}": value for value in iter_public_callables()}


@pytest.mark.parametrize("name", sorted(PUBLIC_CALLABLES_BY_NAME))
def test_public_docstring_is_complete(name):
    value = PUBLIC_CALLABLES_BY_NAME[name]
    docstring = inspect.getdoc(value) or ""
    parameters = get_parameters(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = [argument.name for argument in (*parameters, *fields) if not argument.name.startswith("_")]

    assert docstring
    assert [name for name in names if not re.search(rf"^ +\**{name}: ", docstring, re.MULTILINE)] == []
    assert [parameter.name for parameter in parameters if "Unpack[" in str(parameter.annotation)] == []
    if not inspect.isclass(value):
        has_none_return_type = inspect.get_annotations(value, format=Format.STRING).get("return") == "None"
        assert has_none_return_type or re.search(r"^(Returns|Yields):", docstring, re.MULTILINE)
