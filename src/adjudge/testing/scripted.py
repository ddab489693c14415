"""A fake model that answers from a script."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from adjudge.core.errors import ModelError
from adjudge.core.questions import (
    NONE_OPTION,
    Answer,
    ChoiceAnswer,
    ChoiceQuestion,
    NoulAnswer,
    NoulQuestion,
    Question,
    ScoreAnswer,
    Usage,
)
from adjudge.core.serialization import State
from adjudge.models.base import BaseModel, Estimate, Reply, Request
from adjudge.rules.ruleset import build_question_id


class ScriptedModel(BaseModel):
    """A fake model for tests, which answers from a script and costs nothing.

    | Question | Value in the script |
    |---|---|
    | yes/no | P(yes), `True` or `False` |
    | choice | an option's id, an enum member, `None` for `or_none`, or probabilities by id |
    | scale | a level's number or text, or a list of probabilities |

    A value may also be an exception, which fails the request, or a function that maps the state to a value.
    A question that is not in the script fails its request.

    Args:
        script: The value for each question, keyed by its rule's name, its `ask` key or its sentence.
        name: The model's name and version, as the evidence and the cache record them.

    Attributes:
        script: A copy of the script, which a test may change between calls.
        requests: Every request received so far, in order.
    """

    provider = "scripted"
    batch_size = 64

    def __init__(self, script: Mapping[str, object] | None = None, *, name: str = "scripted") -> None:
        self.script = dict(script or {})
        self.name = name
        self.requests: list[Request] = []

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        """Append the requests to `requests`, and answer them from the script.

        Args:
            requests: The requests of one batch.

        Returns:
            A reply for each request, or a `ModelError` if its script value is missing or is an exception.
        """
        self.requests.extend(requests)
        return [self._build_reply(request) for request in requests]

    def version(self) -> str:
        """Identify the model for the cache.

        Returns:
            `name`.
        """
        return self.name

    def estimate(self, request: Request) -> Estimate:
        """Predict the size of a request.

        Args:
            request: A request that has not been sent.

        Returns:
            The default token estimate, with a cost of zero.
        """
        return Estimate(super().estimate(request).tokens, cost=0.0)

    def _build_reply(self, request: Request) -> Reply | ModelError:
        try:
            answers = {
                question_id: _build_answer(question, self._get_script_value(question_id, question, request.state))
                for question_id, question in request.questions.items()
            }
        except ModelError as error:
            return error
        except Exception as error:
            return ModelError(f"The script failed with {type(error).__name__}: {error}")
        return Reply(self.name, answers, Usage(self.estimate(request).tokens), cost=0.0)

    def _get_script_value(self, question_id: str, question: Question, state: State) -> object:
        keys = [key for key in (question_id, question.instructions) if key in self.script]
        keys = keys or [key for key in self.script if build_question_id(key) == question_id]
        if not keys:
            raise ModelError(f'The script has no answer for "{question_id}" or "{question.instructions}".')
        entry = self.script[keys[0]]
        value = entry(state) if callable(entry) else entry
        if isinstance(value, Exception):
            raise value
        return value


def _build_answer(question: Question, value: Any) -> Answer:
    if isinstance(value, NoulAnswer | ChoiceAnswer | ScoreAnswer):
        return value
    if isinstance(question, NoulQuestion):
        return NoulAnswer(float(value))
    if isinstance(question, ChoiceQuestion):
        items = value.items() if isinstance(value, Mapping) else [(value, 1.0)]
        probabilities = {_get_option_id(option): float(probability) for option, probability in items}
        return ChoiceAnswer.from_probabilities(dict.fromkeys(question.criteria, 0.0) | probabilities)
    if isinstance(value, list | tuple):
        return ScoreAnswer.from_probabilities([float(probability) for probability in value])
    levels = question.criteria
    score = levels.index(value) if isinstance(value, str) else value
    # A fractional score is interpolated between the two adjacent levels.
    return ScoreAnswer.from_probabilities([max(0.0, 1.0 - abs(level - score)) for level in range(len(levels))])


def _get_option_id(option: object) -> str:
    if option is None:
        return NONE_OPTION
    return option.name if isinstance(option, Enum) else str(option)
