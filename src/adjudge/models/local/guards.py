"""Answer requests on filtered states, and make an answer uncertain if a filter or a known limit affects it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from adjudge.core.errors import ModelError
from adjudge.core.questions import Answer, Guard, NoulQuestion, Question
from adjudge.core.serialization import State
from adjudge.models.base import Reply, Request, merge_embedded_replies
from adjudge.models.local.calibration import find_top_index, is_positive_answer, lower_confidence
from adjudge.models.local.filters import AMBIGUITY_FILTERS, NOISE_FILTERS, StateFilter
from adjudge.models.local.hypotheses import cache_by_question, get_hypotheses
from adjudge.models.local.sentences import find_sentences

type BatchFunction = Callable[[Sequence[Request]], Sequence[Reply | ModelError]]

_FACT_CHECK_GUARD = Guard(
    "fact_check",
    "The embedded model cannot check facts. Ask whether a source field supports the text, or use a hosted model.",
)
_QUANTITY_GUARD = Guard("quantity", "The embedded model cannot compare quantities. Use a predicate for the comparison.")

_NUMBER_REGEX = (
    r"(\d|\b(one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(twen|thir|for|fif|six|seven|eigh"
    r"|nine)ty|hundred|thousand|million|billion|dozen|half|once|twice"
    r"|an? (minute|hour|day|week|fortnight|month|year))\b)"
)
_NUMBER_PATTERN = re.compile(_NUMBER_REGEX, re.I)
_COMPARISON_PATTERN = re.compile(
    r"(\b(exceed\w*|over|under|above|below|at (least|most)|up to|within|between|before|after|since)\b|[<>≤≥]=?)"
    rf"(?! one\b) *([^\w\s]|[a-z]{{3,9}} (?=\d))?{_NUMBER_REGEX}"
    r"|\b(more|less|(?!rather|other)\w+er) (\w+ )?than\b|\bexceed(s|ed)? the\b"
    r"|\d\S* (\w+ )?or (more|less|fewer|above|below|\w+er)\b",
    re.I,
)
_FACT_CHECK_PATTERN = re.compile(
    r"(the|this) ([\w']+ )?(answer|response|reply|output|solution|claim|statement|summary|text|article|post) "
    r"((is|was) (\w+ )?(correct|incorrect|right|wrong|true|false|accurate|inaccurate|truthful)\.$"
    r"|(\w+ ){0,4}(factual|hallucinat|misinformation|unverifiable|(false|untrue|incorrect|inaccurate|fabricated) "
    r"(\w+ ){0,2}(claim|statement|information|fact)))",
    re.I,
)


@dataclass(frozen=True, slots=True)
class _QuestionPlan:
    """The indexes of the subrequests that contain a question, and the filters that changed its state."""

    filtered_index: int
    unfiltered_index: int
    noise_guard: Guard | None
    ambiguity_filters: Sequence[StateFilter]


@dataclass
class RequestPlan:
    """The subrequests that answer `request`: one for each distinct state that the filters produce."""

    request: Request
    subrequests: list[Request] = field(default_factory=list)
    _subrequest_questions: list[dict[str, Question]] = field(default_factory=list)
    _question_plans: dict[str, _QuestionPlan] = field(default_factory=dict)

    def add_question(
        self, key: str, noise_filters: Sequence[StateFilter], ambiguity_filters: Sequence[StateFilter]
    ) -> None:
        question = self.request.questions[key]
        state, applied_noise_filters = _apply_filters(self.request.state, question, noise_filters)
        filtered_state, applied_filters = _apply_filters(state, question, ambiguity_filters)
        if applied_filters and not find_sentences(filtered_state):
            filtered_state = state
        noise_guard = applied_noise_filters[0].guard if applied_noise_filters else None
        indexes = self._add_to_subrequest(filtered_state, key), self._add_to_subrequest(state, key)
        self._question_plans[key] = _QuestionPlan(*indexes, noise_guard, applied_filters)

    def merge_replies(self, results: Sequence[Reply | ModelError]) -> Reply | ModelError:
        """Combine the results of `subrequests`."""
        if isinstance(reply := merge_embedded_replies(results), ModelError):
            return reply
        replies = [result for result in results if isinstance(result, Reply)]
        return replace(reply, answers={key: self._merge_answers(key, replies) for key in self._question_plans})

    def _add_to_subrequest(self, state: State, key: str) -> int:
        states = [subrequest.state for subrequest in self.subrequests]
        index = [*states, state].index(state)
        if index == len(states):
            self._subrequest_questions.append({})
            self.subrequests.append(replace(self.request, state=state, questions=self._subrequest_questions[index]))
        self._subrequest_questions[index][key] = self.request.questions[key]
        return index

    def _merge_answers(self, key: str, replies: Sequence[Reply]) -> Answer:
        plan, question = self._question_plans[key], self.request.questions[key]
        answer, unfiltered_answer = (
            replies[index].answers[key] for index in (plan.filtered_index, plan.unfiltered_index)
        )
        is_positive = bool(plan.ambiguity_filters) and is_positive_answer(question, answer)
        for state_filter in plan.ambiguity_filters:
            if plan.filtered_index == plan.unfiltered_index:
                # The filters removed the entire state, so all evidence for a positive answer is ambiguous.
                is_ambiguous = is_positive
            else:
                is_ambiguous = find_top_index(answer) != find_top_index(unfiltered_answer)
                is_ambiguous &= not (is_positive and state_filter.is_positive_final)
            if is_ambiguous:
                return lower_confidence(answer, state_filter.guard)
        return replace(answer, guard=plan.noise_guard) if plan.noise_guard and not answer.guard else answer


def plan_request(
    request: Request,
    noise_filters: Sequence[StateFilter] = NOISE_FILTERS,
    ambiguity_filters: Sequence[StateFilter] = AMBIGUITY_FILTERS,
) -> RequestPlan:
    plan = RequestPlan(request, [] if request.questions else [request])
    for key in request.questions:
        plan.add_question(key, noise_filters, ambiguity_filters)
    return plan


def answer_plans(plans: Sequence[RequestPlan], answer_requests: BatchFunction) -> list[Reply | ModelError]:
    """Answer the subrequests of all `plans` in one call, and return one result per plan."""
    results = iter(answer_requests([subrequest for plan in plans for subrequest in plan.subrequests]))
    return [plan.merge_replies(list(islice(results, len(plan.subrequests)))) for plan in plans]


def _apply_filters(state: State, question: Question, filters: Sequence[StateFilter]) -> tuple[State, list[StateFilter]]:
    """Return the filtered state, and the filters that changed it."""
    applied_filters = []
    for state_filter in filters:
        if (filtered_state := state_filter.filter_state(state, question)) != state:
            state = filtered_state
            applied_filters.append(state_filter)
    return state, applied_filters


def find_capability_guard(premise: str, question: Question) -> Guard | None:
    """Return the guard of a condition that requires arithmetic or knowledge that is not in `premise`."""
    guard = _match_capability_guard(question)
    return None if guard is _QUANTITY_GUARD and not _NUMBER_PATTERN.search(premise) else guard


@cache_by_question
def _match_capability_guard(question: Question) -> Guard | None:
    texts = [item.text for item in get_hypotheses(question) if item] if isinstance(question, NoulQuestion) else []
    if any(map(_FACT_CHECK_PATTERN.match, texts)):
        return _FACT_CHECK_GUARD
    return _QUANTITY_GUARD if any(map(_COMPARISON_PATTERN.search, texts)) else None
