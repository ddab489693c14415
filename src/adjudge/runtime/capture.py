"""`capture_decisions`, and the conversion of a call's judgments to a `DecisionInfo` for each output."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, cast

from frozendict import frozendict

from adjudge.core.evidence import DecisionInfo, DecisionSource
from adjudge.core.fingerprints import compute_fingerprint, compute_text_fingerprint
from adjudge.core.policy import Policy
from adjudge.core.questions import ChoiceAnswer, NoulAnswer, QuestionSpec, ScoreQuestion, get_rule_label
from adjudge.rules.evaluation import EvaluationNode
from adjudge.rules.judgments import Judgments

_UNKNOWN_SOURCE = DecisionSource()


class DecisionCapture:
    """The records that a `capture_decisions()` block has collected. They remain readable after the block."""

    def __init__(self) -> None:
        self._records: list[DecisionInfo] = []

    @property
    def decisions(self) -> tuple[DecisionInfo, ...]:
        """One record per output: calls in order of completion, and each call's outputs in source order."""
        return tuple(self._records)


class _CaptureBuffer:
    """A detachable reference to the records, which a context that outlives the block must not retain."""

    def __init__(self, records: list[DecisionInfo]) -> None:
        self.records: list[DecisionInfo] | None = records
        self.lock = threading.Lock()


_ACTIVE_BUFFERS: ContextVar[tuple[_CaptureBuffer, ...]] = ContextVar("adjudge_captures", default=())

get_active_buffers = _ACTIVE_BUFFERS.get


@contextmanager
def capture_decisions() -> Iterator[DecisionCapture]:
    """Collect a `DecisionInfo` for each output that a model answers within a `with` block.

    The capture covers expressions and templates, including those in asyncio tasks that the block starts and in
    threads that run with a copy of its context. Blocks may nest, and each one receives every record. An output
    that is answered entirely from the cache or by predicates produces no record.

    Yields:
        The capture, whose `decisions` accumulates records until the block exits.
    """
    capture = DecisionCapture()
    buffer = _CaptureBuffer(capture._records)
    _ACTIVE_BUFFERS.set((*_ACTIVE_BUFFERS.get(), buffer))
    try:
        yield capture
    finally:
        with buffer.lock:
            buffer.records = None
        # A reset by token would fail if a generator exits the block in another context, or out of order.
        _ACTIVE_BUFFERS.set(tuple(item for item in _ACTIVE_BUFFERS.get() if item is not buffer))


def publish_records(buffers: Iterable[_CaptureBuffer], records: list[DecisionInfo]) -> None:
    """Append `records` to each of `buffers` whose block has not exited."""
    for buffer in buffers:
        with buffer.lock:
            if buffer.records is not None:
                buffer.records += records


class OutputPath(NamedTuple):
    """The `path` within an output that contains the answer to the rule named `key`."""

    key: str
    path: tuple[str, ...]
    label: str | None = None
    has_threshold: bool = True


class CallOrigin(NamedTuple):
    """A call's prompt text and input fingerprints, computed before the request because inputs are mutable."""

    text: str
    inputs: Mapping[str, str | None]
    source: DecisionSource = _UNKNOWN_SOURCE
    has_computed_inputs: bool = False


class CapturedOutput(NamedTuple):
    """An output's record, and whether any of its answers was returned by a model in this call."""

    info: DecisionInfo
    is_cache_miss: bool


def iter_outputs(
    judgments: Judgments, output_paths: Mapping[str, Sequence[OutputPath]], origin: CallOrigin, model_name: str
) -> Iterator[CapturedOutput]:
    """Yield a `CapturedOutput` for each key of `output_paths` that has a model answer, in order."""
    evidence = judgments.evidence
    requests_by_question = {
        question.key: request for request in evidence.requests for question in request.questions.values()
    }
    state_fingerprint = compute_fingerprint(evidence.requests[0].state)
    criteria_fingerprint = _fingerprint_criteria(frozenset(requests_by_question))
    config_fingerprint = _fingerprint_config(model_name, evidence.policy)
    prompt_fingerprint = compute_text_fingerprint(f"{state_fingerprint}{[*origin.inputs.values()]}{origin.text}")
    request_fingerprint = compute_text_fingerprint(f"{state_fingerprint}{criteria_fingerprint}{config_fingerprint}")
    fingerprints = state_fingerprint, criteria_fingerprint, config_fingerprint, request_fingerprint
    for name, paths in output_paths.items():
        answers, source_request = [], None
        for output_path, leaf in _iter_answered_leaves(judgments, paths):
            answers.append(_build_answer_fields(output_path, leaf))
            request = requests_by_question[leaf.spec.question.key]  # type: ignore[union-attr]
            if source_request is None or source_request.cached or not request.cached:
                source_request = request
        if source_request is None:
            continue
        is_single_answer = len(answers) == 1 and leaf is judgments.evaluations[output_path.key]
        info = DecisionInfo(
            judgments.decision_id,
            (name,),
            source_request.provider,
            source_request.model,
            origin.source,
            prompt_fingerprint,
            origin.inputs,
            *fingerprints,
            origin.has_computed_inputs,
            tuple(answers),
            *(_build_summary_fields(output_path, leaf, answers[0]) if is_single_answer else ()),
        )
        yield CapturedOutput(info, not source_request.cached)


def _iter_answered_leaves(
    judgments: Judgments, output_paths: Sequence[OutputPath]
) -> Iterator[tuple[OutputPath, EvaluationNode]]:
    for output_path in output_paths:
        evaluation = judgments.evaluations[output_path.key]
        if evaluation.children:
            for leaf in evaluation.iter_active_leaves():
                if leaf.answer is not None:
                    yield output_path._replace(label=get_rule_label(leaf.spec)), leaf
        elif evaluation.answer is not None:
            yield output_path, evaluation


def _build_answer_fields(output_path: OutputPath, leaf: EvaluationNode) -> Mapping[str, Any]:
    answer = leaf.answer
    assert answer is not None
    fields: dict[str, Any] = {"type": answer.type, "path": output_path.path}
    if output_path.label is not None:
        fields["label"] = output_path.label
    if isinstance(answer, NoulAnswer):
        fields["probability"] = answer.probability
    elif isinstance(answer, ChoiceAnswer):
        probabilities = frozendict(answer.probabilities)
        fields.update(choice=answer.choice, confidence=leaf.confidence, probabilities=probabilities)
    else:
        levels = cast(ScoreQuestion, cast(QuestionSpec, leaf.spec).question).criteria
        fields.update(score=answer.score, confidence=leaf.confidence)
        fields.update(probabilities=frozendict(enumerate(answer.probabilities)))
        fields.update(legend=frozendict(enumerate(levels)))
    return frozendict(fields)


def _build_summary_fields(output_path: OutputPath, leaf: EvaluationNode, answer: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the positional fields of a `DecisionInfo`, starting at `probability`."""
    if not isinstance(leaf.answer, NoulAnswer):
        return None, None, None, leaf.confidence, answer["probabilities"], answer.get("legend")
    probability, noul_policy = leaf.answer.probability, leaf.policy.noul
    if not output_path.has_threshold or not leaf.is_decided:
        return (probability,)
    if noul_policy.yes_above == noul_policy.no_below:
        return probability, noul_policy.yes_above, ">"
    return (probability, noul_policy.yes_above, ">=") if leaf.verdict else (probability, noul_policy.no_below, "<=")


@lru_cache(maxsize=256)
def _fingerprint_criteria(question_keys: frozenset[str]) -> str | None:
    return compute_fingerprint(question_keys)


@lru_cache(maxsize=256)
def _fingerprint_config(model_name: str, policy: Policy) -> str | None:
    return compute_fingerprint((model_name, policy))
