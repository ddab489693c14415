"""A model with no inference cost, for measuring adjudge's overhead.

As a script, this module is the `adjudge` command with that model. It must import no other benchmark module.
"""

import sys
import zlib
from collections.abc import Sequence
from unittest.mock import patch

from adjudge import BaseModel, ChoiceAnswer, NoulAnswer, Reply, Request, ScoreAnswer
from adjudge.core.questions import Answer, Question


def compute_hash_probability(state: object) -> float:
    """Return a deterministic P(yes) for `state`. Most values are near 0 or 1."""
    uniform_value = zlib.crc32(str(state).encode()) % 1000 / 1000
    return round(uniform_value**3 / (uniform_value**3 + (1 - uniform_value) ** 3), 4)


class InstantModel(BaseModel):
    provider = name = "instant"
    batch_size = 128

    def __init__(self) -> None:
        self._answer_cache: dict[str, Answer] = {}

    def version(self) -> str:
        return self.name

    def answer(self, requests: Sequence[Request], /) -> list[Reply]:
        return [Reply(self.name, self._answer_request(request), cost=0.0) for request in requests]

    def _answer_request(self, request: Request) -> dict[str, Answer]:
        return {key: self._answer_question(question, request.state) for key, question in request.questions.items()}

    def _answer_question(self, question: Question, state: object) -> Answer:
        if question.type == "noul":
            return NoulAnswer(compute_hash_probability(state))
        if question.key not in self._answer_cache:
            other_option_count = len(question.criteria) - 1
            probabilities = [0.9] + [0.1 / other_option_count] * other_option_count
            self._answer_cache[question.key] = (
                ChoiceAnswer.from_probabilities(dict(zip(question.criteria, probabilities, strict=True)))
                if question.type == "choice"
                else ScoreAnswer.from_probabilities(probabilities)
            )
        return self._answer_cache[question.key]


if __name__ == "__main__":
    from adjudge.cli import main

    with patch("adjudge.models.registry._create_model", lambda _: InstantModel()):
        sys.exit(main())
