"""The rule evaluator: a pure function from a rule, predicate results, answers and a policy to a verdict.

A live run evaluates twice: without answers, to find the questions that the predicates leave unresolved, and
with the answers, to get the verdict. A replay evaluates once, from stored evidence.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

from frozendict import frozendict

from adjudge.core.evidence import (
    ChoiceRecord,
    CodeRecord,
    Evidence,
    JudgmentRecord,
    NoulRecord,
    RequestRecord,
    ScoreRecord,
    Verdict,
)
from adjudge.core.policy import UNCERTAIN, Policy, Truth, combine_truths
from adjudge.core.questions import (
    Answer,
    ChoiceAnswer,
    CodeSpec,
    NoulAnswer,
    QuestionSpec,
    RuleSpec,
    ScoreAnswer,
    ScoreQuestion,
    compute_choice_confidence,
    compute_score_confidence,
    find_most_probable_level,
    get_rule_label,
)

type NodeVerdict = Truth | str | int
"""A truth value, an option's id or a level's index. Test for `UNCERTAIN` with `is`: an option may equal it."""

type PredicateLookup = Callable[[int], bool | None]
"""Returns the result of the predicate at an index, or `None` if it did not run."""

# The error that rounding probabilities to two decimals can cause in a confidence computed from them.
_CONFIDENCE_TOLERANCE = 0.02

_BOOLEAN_VERDICTS = {True: Verdict("decided", True), False: Verdict("decided", False)}
_UNCERTAIN_VERDICT = Verdict("uncertain")


class EvaluationNode(NamedTuple):
    """The result of evaluating one node of a rule, with the policy that applies to that node."""

    spec: RuleSpec
    policy: Policy
    verdict: NodeVerdict = UNCERTAIN
    is_decided_by_code: bool = False
    """Whether predicates alone determine the verdict."""
    answer: Answer | None = None
    confidence: float | None = None
    children: tuple[EvaluationNode, ...] = ()
    needs_model: bool = False
    """Whether a missing answer could decide the node: a refused question, or one that was not escalated."""

    @property
    def is_decided(self) -> bool:
        return self.verdict is not UNCERTAIN

    @property
    def truth(self) -> Truth:
        return self.verdict if isinstance(self.verdict, bool) else UNCERTAIN

    def iter_active_leaves(self, *, is_active: bool = True) -> Iterator[EvaluationNode]:
        """Yield the predicates that ran and the questions that they did not short-circuit, left to right."""
        if self.children:
            for child in self.children:
                yield from child.iter_active_leaves(is_active=is_active and not self.is_decided_by_code)
        elif self.is_decided_by_code or (is_active and isinstance(self.spec, QuestionSpec)):
            yield self

    def iter_uncertain_leaves(self) -> Iterator[EvaluationNode]:
        """Yield the questions that make this node uncertain."""
        if self.is_decided:
            return
        if isinstance(self.spec, QuestionSpec):
            yield self
        for child in self.children:
            yield from child.iter_uncertain_leaves()

    def find_unresolved_keys(self) -> set[str]:
        """Return the `Question.key` of each question that makes this node uncertain."""
        return {cast(QuestionSpec, leaf.spec).question.key for leaf in self.iter_uncertain_leaves()}


class AnswersByStage(NamedTuple):
    """Answers by `Question.key`. `second_stage` has those of a cascade's second model, or is `None` without one."""

    first_stage: Mapping[str, Answer]
    second_stage: Mapping[str, Answer] | None = None
    refused_keys: frozenset[str] = frozenset()
    """The keys of the questions that either model refused."""

    @classmethod
    def from_requests(cls, requests: Iterable[RequestRecord], escalates_to: str | None) -> AnswersByStage:
        """Group the answers of `requests` by cascade stage, for `evaluate_rule`."""
        first_stage: dict[str, Answer] = {}
        second_stage: dict[str, Answer] = {}
        refused_keys: frozenset[str] = frozenset()
        for request in requests:
            for question_id, answer in request.answers.items():
                (second_stage if request.escalated else first_stage)[request.questions[question_id].key] = answer
            if len(request.answers) < len(request.questions):
                refused_keys |= {request.questions[question_id].key for question_id in find_refused_ids(request)}
        return cls(first_stage, None if escalates_to is None else second_stage, refused_keys)


def evaluate_rule(
    spec: RuleSpec, get_predicate_result: PredicateLookup, answers: AnswersByStage, policy: Policy
) -> EvaluationNode:
    """Evaluate a rule. If it is uncertain, second-stage answers replace those of the unresolved questions."""
    first_stage, second_stage, refused_keys = answers
    node = evaluate_spec(spec, get_predicate_result, first_stage, policy)
    if node.is_decided or (second_stage is None and not refused_keys):
        return node
    unresolved_keys = node.find_unresolved_keys()
    if second_stage is None:
        return node._replace(needs_model=not unresolved_keys.isdisjoint(refused_keys))
    escalated_answers = {key: second_stage[key] for key in unresolved_keys if key in second_stage}
    node = evaluate_spec(spec, get_predicate_result, {**first_stage, **escalated_answers}, policy)
    return node._replace(needs_model=not node.is_decided and len(escalated_answers) < len(unresolved_keys))


def evaluate_spec(
    spec: RuleSpec, get_predicate_result: PredicateLookup, answers: Mapping[str, Answer], policy: Policy
) -> EvaluationNode:
    """Evaluate a rule in one stage. `answers` is keyed by `Question.key`, and an absent question is uncertain."""
    policy = policy.resolve_scope(spec.name)
    if isinstance(spec, QuestionSpec):
        return _evaluate_question(spec, answers.get(spec.question.key), policy)
    if isinstance(spec, CodeSpec):
        result = get_predicate_result(spec.position)
        return EvaluationNode(spec, policy, UNCERTAIN if result is None else result, result is not None)
    if spec.kind == "not":
        child = evaluate_spec(spec.parts[0], get_predicate_result, answers, policy)
        truth: Truth = not child.verdict if child.is_decided else UNCERTAIN
        return EvaluationNode(spec, policy, truth, child.is_decided_by_code, children=(child,))
    short_circuit_value = spec.kind == "any"
    children: list[EvaluationNode] = []
    is_short_circuited = False
    for part in spec.parts:
        children.append(child := evaluate_spec(part, get_predicate_result, answers, policy))
        if child.is_decided_by_code and child.verdict is short_circuit_value:
            is_short_circuited, get_predicate_result = True, lambda _: None
    truth = combine_truths([child.truth for child in children], short_circuit_value=short_circuit_value)
    is_decided_by_code = is_short_circuited or all(child.is_decided_by_code for child in children)
    return EvaluationNode(spec, policy, truth, is_decided_by_code, children=tuple(children))


def _evaluate_question(spec: QuestionSpec, answer: Answer | None, policy: Policy) -> EvaluationNode:
    if answer is None:
        return EvaluationNode(spec, policy)
    if isinstance(answer, NoulAnswer):
        return EvaluationNode(spec, policy, policy.noul.classify_probability(answer.probability), False, answer)
    if isinstance(answer, ChoiceAnswer):
        confidence, confidence_policy = compute_choice_confidence(list(answer.probabilities.values())), policy.choice
    else:
        confidence, confidence_policy = compute_score_confidence(answer.probabilities), policy.score
    # Servers define "confidence" differently, so it is recomputed for comparison with a threshold. A server's
    # value is used if it matches the formula, because it was computed before the probabilities were rounded.
    confidence = answer.confidence if abs(answer.confidence - confidence) <= _CONFIDENCE_TOLERANCE else confidence
    verdict = get_top_prediction(answer) if confidence >= confidence_policy.min_confidence else UNCERTAIN
    return EvaluationNode(spec, policy, verdict, False, answer, confidence)


def get_top_prediction(answer: ChoiceAnswer | ScoreAnswer) -> str | int:
    """Return the most probable option's id, or the most probable level's index."""
    return answer.choice if isinstance(answer, ChoiceAnswer) else find_most_probable_level(answer.probabilities)


def build_judgment_records(
    evaluations: Mapping[str, EvaluationNode], decision_id: str, question_ids: Mapping[str, str]
) -> tuple[JudgmentRecord, ...]:
    """Build a record for each active predicate and answer. `question_ids` is keyed by `Question.key`."""
    records: list[JudgmentRecord] = []
    for key, evaluation in evaluations.items():
        for leaf in evaluation.iter_active_leaves():
            spec, answer = leaf.spec, leaf.answer
            if isinstance(spec, CodeSpec):
                records.append(CodeRecord(decision_id, key, spec.name, spec.position, leaf.verdict is True))
            elif isinstance(spec, QuestionSpec) and answer is not None:
                question, confidence, is_accepted = spec.question, cast(float, leaf.confidence), leaf.is_decided
                header = decision_id, key, get_rule_label(spec), question_ids[question.key], question.instructions
                if isinstance(answer, NoulAnswer):
                    records.append(NoulRecord(*header, answer.probability, leaf.truth))
                elif isinstance(answer, ChoiceAnswer):
                    records.append(ChoiceRecord(*header, answer.choice, confidence, answer.probabilities, is_accepted))
                else:
                    records.append(ScoreRecord(*header, answer.score, confidence, answer.probabilities, is_accepted))
    return tuple(records)


def find_refused_ids(request: RequestRecord) -> list[str]:
    """Return the ids of the refused questions. A validated reply answers every other question."""
    return [question_id for question_id in request.questions if question_id not in request.answers]


def evaluate_evidence(evidence: Evidence, policy: Policy | None = None) -> dict[str, EvaluationNode]:
    """Re-evaluate one decision's rules from its evidence, under `policy` or else the recorded policy."""
    return build_evidence_evaluator(evidence)(policy or evidence.policy)


def build_evidence_evaluator(evidence: Evidence) -> Callable[[Policy], dict[str, EvaluationNode]]:
    """Return `evaluate_evidence` as a function of the policy, so that `evidence` is indexed only once."""
    answers = AnswersByStage.from_requests(evidence.requests, evidence.escalates_to)
    predicate_results: dict[str, dict[int, bool]] = {key: {} for key in evidence.rules}
    for record in evidence.judgments:
        if isinstance(record, CodeRecord):
            predicate_results[record.rule][record.position] = record.truth
    return lambda policy: {
        key: evaluate_rule(spec, predicate_results[key].get, answers, policy.resolve_scope(key))
        for key, spec in evidence.rules.items()
    }


def to_verdict(evaluation: EvaluationNode) -> Verdict:
    if isinstance(evaluation.verdict, bool):
        return _BOOLEAN_VERDICTS[evaluation.verdict]
    return _UNCERTAIN_VERDICT if evaluation.verdict is UNCERTAIN else Verdict("decided", get_top_label(evaluation))


def to_verdicts(evaluations: Mapping[str, EvaluationNode]) -> Mapping[str, Verdict]:
    return frozendict({key: to_verdict(evaluation) for key, evaluation in evaluations.items()})


def get_top_label(evaluation: EvaluationNode) -> str:
    """Return the most probable option's id, or the most probable level's text."""
    top_prediction = get_top_prediction(cast(ChoiceAnswer | ScoreAnswer, evaluation.answer))
    if isinstance(top_prediction, str):
        return top_prediction
    return cast(ScoreQuestion, cast(QuestionSpec, evaluation.spec).question).criteria[top_prediction]
