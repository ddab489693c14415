from functools import partial, reduce

import pytest

from adjudge import RuleError, all_of, any_of, choose_from, means, predicate, scale
from tests.rules.sample_rules import (
    Team,
    Ticket,
    create_scripted_judge,
    is_open,
    is_stuck,
    needs_attention,
    team,
    urgency,
)


async def is_valid_subject(_):
    return False


class AsyncPredicate:
    async def __call__(self, _):
        return False


def create_sentences(sentence_count):
    return [f"Sentence {index}." for index in range(sentence_count)]


def get_wire_question(rule):
    (request,) = create_scripted_judge()[0].given("text").ask(rule=rule).plan().requests
    return next(iter(request.questions.values())).to_wire()


@pytest.mark.parametrize(
    ("build_rule", "message"),
    [
        (lambda: means(" "), "blank"),
        (lambda: means(3), "must be text; got int"),
        (lambda: means("\ud800"), "not valid Unicode"),
        (lambda: is_stuck.named(""), "blank"),
        (lambda: is_stuck.including(), "at least one"),
        (lambda: is_stuck.excluding(["a"]), "must be text"),
        (lambda: is_stuck & True, "got bool"),
        (lambda: is_stuck | urgency, r"measure\(\)"),
        (lambda: all_of(), "at least one"),
        (lambda: any_of(*create_sentences(257)), "257 sentences, and the limit is 256"),
        (lambda: reduce(lambda rule, _: ~rule, range(65), is_stuck), "64 levels"),
        (lambda: predicate("text"), "must be a function"),
        (lambda: is_stuck & is_valid_subject, "is_valid_subject is async"),
        (lambda: predicate(partial(is_valid_subject)), "async"),
        (lambda: predicate(AsyncPredicate()), "async"),
        (lambda: scale("How?", ["one"]), "2 to 10 levels; got 1"),
        (lambda: scale("How?", create_sentences(11)), "got 11"),
        (lambda: scale("How?", "ab"), "list of strings"),
        (lambda: scale("How?", ["a", "a"]), "same text"),
        (lambda: choose_from([], by="Which?"), "at least one"),
        (lambda: choose_from({"a", "b"}, by="Which?"), "must be ordered"),
        (lambda: choose_from("ab", by="Which?"), "got str"),
        (lambda: choose_from(["a", "a"], by="Which?"), 'the id "a"'),
        (lambda: choose_from(["none"], by="Which?", or_none="Neither."), 'the id "none"'),
        (lambda: choose_from([object()], by="Which?"), "seen_as"),
        (lambda: choose_from(["a"], by=""), "blank"),
    ],
)
def test_invalid_rule_is_rejected(build_rule, message):
    with pytest.raises(RuleError, match=message):
        build_rule()


def test_limits_are_inclusive():
    assert create_scripted_judge()[0].given("text").when(any_of(*create_sentences(256))).plan().question_count == 256
    assert len(get_wire_question(scale("How?", create_sentences(10)))["criteria"]) == 10
    assert len(get_wire_question(choose_from(create_sentences(254), by="Which?", or_none="None."))["criteria"]) == 255


def test_criteria_are_sent_without_mutating_original():
    refined_rule = is_stuck.excluding("They have a workaround.").including("No sign-in.").including("No app.")

    assert get_wire_question(refined_rule)["criteria"] == {
        "true": "No sign-in.\nNo app.",
        "false": "They have a workaround.",
    }
    assert refined_rule.label == "stuck"
    assert get_wire_question(is_stuck) == {"type": "noul", "instructions": "The customer cannot use the product."}
    with pytest.raises(AttributeError):
        is_stuck.spec = refined_rule.spec


@pytest.mark.parametrize("rule", [needs_attention, ~is_stuck, predicate(is_open), urgency, team])
def test_only_sentence_accepts_criteria(rule):
    assert not hasattr(rule, "including")
    assert not hasattr(rule, "excluding")


@pytest.mark.parametrize(
    ("rule", "expected_description"),
    [
        (
            needs_attention,
            '(stuck or "The customer threatens to leave.") and is_open and not "This is spam."',
        ),
        (means("A.").unless(predicate(is_open, name="live")), '"A." and not live'),
        (means("A.").including("B."), '"A." including "B."'),
        (urgency, '"How urgent is this?" (It can wait. < This week. < Today.)'),
        (team, '"Which team?" (BILLING / BUGS / none)'),
    ],
)
def test_rule_description(rule, expected_description):
    assert rule.describe() == expected_description


TICKETS = [Ticket("first"), Ticket("second")]


@pytest.mark.parametrize(
    ("options", "keywords", "expected_criteria"),
    [
        (["red", "uncertain"], {}, {"red": None, "uncertain": None}),
        ({"red": "Warm.", "blue": "Cold."}, {}, {"red": "Warm.", "blue": "Cold."}),
        (Team, {}, {"BILLING": "Payments and refunds.", "BUGS": "Something is broken."}),
        (TICKETS, {"seen_as": lambda ticket: ticket.body}, {"0": "first", "1": "second"}),
        (
            TICKETS,
            {"key": lambda ticket: ticket.body[0], "seen_as": lambda ticket: ticket.body},
            {"f": "first", "s": "second"},
        ),
        ([10, 20], {}, {"0": "10", "1": "20"}),
    ],
)
def test_option_ids_and_original_object(options, keywords, expected_criteria):
    rule = choose_from(options, by="Which?", **keywords)
    judge, _ = create_scripted_judge({"Which?": list(expected_criteria)[1]})

    assert list(get_wire_question(rule)["criteria"].items()) == list(expected_criteria.items())
    assert judge.given("text").choose(rule).run().value is list(options)[1]
