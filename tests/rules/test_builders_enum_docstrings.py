import sys
from enum import Enum, StrEnum, auto, unique
from types import ModuleType

from adjudge import choose_from
from adjudge.rules.builders import describe_enum_members


@unique
class Queue(Enum):
    """The class docstring describes no member."""

    Q1 = auto()
    """Payments and invoices."""
    Q2: int = auto()
    """
    Crashes
    and errors.
    """
    Q3 = auto()


def get_descriptions(options, **keywords):
    return dict(choose_from(options, by="Which queue?", **keywords).spec.question.criteria)


def test_member_docstrings_describe_options():
    expected_descriptions = {"Q1": "Payments and invoices.", "Q2": "Crashes\nand errors.", "Q3": None}

    assert get_descriptions(Queue) == expected_descriptions
    assert get_descriptions([Queue.Q1]) == {"Q1": expected_descriptions["Q1"]}


def test_explicit_description_overrides_docstring():
    assert get_descriptions({Queue.Q1: "Money."}) == {"Q1": "Money."}
    assert get_descriptions([Queue.Q1], seen_as=lambda _: "Money.") == {"Q1": "Money."}


def test_docstring_overrides_string_value():
    class Queue(StrEnum):  # Has the same name as the module-level class, but a different line number.
        Q1 = "q-001"
        """Shipping."""
        Q2 = "Returns."

    assert get_descriptions(Queue) == {"Q1": "Shipping.", "Q2": "Returns."}


def test_alias_docstring_describes_its_member():
    class Priority(Enum):
        P1 = 1
        URGENT = P1
        """Needs a reply today."""

    assert describe_enum_members(Priority) == {"P1": "Needs a reply today."}


def test_doc_attribute_needs_no_source():
    priority_enum = Enum("Priority", ["P1", "P2"])
    priority_enum.P1.__doc__ = "Needs a reply today."

    assert get_descriptions(priority_enum) == {"P1": "Needs a reply today.", "P2": None}


def test_notebook_cell_is_read_from_history(monkeypatch):
    cell_template = 'import enum\nclass Priority(enum.Enum):\n    P1 = 1\n    """{}"""\n'
    notebook = ModuleType("notebook_namespace")
    notebook.In = ["", cell_template.format("Old."), cell_template.format("New."), "invalid syntax ("]
    monkeypatch.setitem(sys.modules, notebook.__name__, notebook)
    exec(notebook.In[2], vars(notebook))

    assert describe_enum_members(notebook.Priority) == {"P1": "New."}


def test_class_without_source_has_no_descriptions():
    namespace = {"__name__": "missing_module", "Enum": Enum}
    exec("class Priority(Enum):\n    LOW = 1\n", namespace)

    assert get_descriptions(namespace["Priority"]) == {"LOW": None}
