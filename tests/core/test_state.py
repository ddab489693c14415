import math
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import reduce
from uuid import UUID

import numpy as np
import pydantic
import pytest

from adjudge import BlankSubject, InputError
from tests.rules.sample_rules import Team, Ticket, create_scripted_judge, is_stuck


class Account(pydantic.BaseModel):
    name: str
    password: pydantic.SecretStr
    notes: str = pydantic.Field("private", exclude=True)


@dataclass
class Login:
    token: pydantic.SecretBytes


class Opaque:
    def __repr__(self):
        raise AssertionError("An opaque object must not be converted to a string.")

    __str__ = __repr__


def create_nested_list(depth):
    return reduce(lambda value, _: [value], range(depth), "text")


def create_cyclic_list():
    items = ["text"]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("subject", "expected_state"),
    [
        ("{{ stuck }} %s\n", "{{ stuck }} %s\n"),
        (0, "0"),
        (False, "false"),
        (Ticket("Help"), {"body": "Help", "open": True}),
        (namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        ({1: [date(2026, 1, 2), Decimal("1.10")]}, {"1": ("2026-01-02", "1.10")}),
        ([datetime(2026, 1, 2, tzinfo=UTC), Team.BUGS], ("2026-01-02T00:00:00+00:00", Team.BUGS.value)),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ({10, 9, "b", "a"}, ("a", "b", 9, 10)),
        ([math.nan, math.inf, 1.5], (None, "Infinity", 1.5)),
        ([np.int64(3), np.array([0.5]), np.True_], (3, (0.5,), True)),
        (np.datetime64("2026-01-02T03:04:05", "ns"), "2026-01-02T03:04:05"),
        (Account(name="Ann", password="hunter2"), {"name": "Ann", "password": "**********"}),
        ([Login(pydantic.SecretBytes(b"hunter2"))], ({"token": "**********"},)),
    ],
)
def test_subject_is_sent_only_as_json_state(subject, expected_state):
    judge, model = create_scripted_judge()

    evidence = judge.given(subject).when(is_stuck).run().evidence

    assert model.requests[0].state == evidence.requests[0].state == expected_state
    assert model.requests[0].questions == {"stuck": is_stuck.spec.question}
    assert "hunter2" not in evidence.to_json()


@pytest.mark.parametrize(
    ("create_subject", "error_type", "message"),
    [
        (Opaque, InputError, "type Opaque. Use seen_as"),
        (lambda: {"a": [Opaque()]}, InputError, "seen_as"),
        (lambda: b"bytes", InputError, "seen_as"),
        (lambda: iter(["a"]), InputError, "seen_as"),
        (lambda: {1: "a", "1": "b"}, InputError, "same string"),
        (lambda: "\ud800", InputError, "not valid Unicode"),
        (lambda: "a" * (2**20 + 1), InputError, "1 MB"),
        (lambda: "é" * (2**19 + 1), InputError, "1 MB"),
        (lambda: [["a" * 1000] * 10**4] * 10**4, InputError, "1 MB"),
        (lambda: create_nested_list(65), InputError, "64 levels"),
        (create_cyclic_list, InputError, "contains itself"),
        (lambda: {"a": " ", "b": [None, math.nan]}, BlankSubject, "blank"),
    ],
)
def test_invalid_subject_sends_no_request(create_subject, error_type, message):
    judge, model = create_scripted_judge()

    with pytest.raises(error_type, match=message):
        judge.given(create_subject()).when(is_stuck).run()
    assert model.requests == []


def test_limits_are_inclusive():
    result = create_scripted_judge()[0].each(["a" * 2**20, create_nested_list(64)]).where(is_stuck).run()

    assert len(result.accepted) == 2


def test_evidence_copies_mutable_subject():
    subject = {"tags": ["a"]}
    evidence = create_scripted_judge()[0].given(subject).when(is_stuck).run().evidence

    subject["tags"].append("b")

    assert evidence.requests[0].state == {"tags": ("a",)}
