"""Sets of rules that share one request, their evaluation for one subject, and certificate checks.

A certificate applies only to the rule, user code, state fields and model versions that it was issued for.
"""

import inspect
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

from frozendict import frozendict

from adjudge.core.errors import RuleError
from adjudge.core.evidence import Evidence, RequestRecord
from adjudge.core.fingerprints import compute_text_fingerprint
from adjudge.core.policy import Policy
from adjudge.core.questions import CodeSpec, Question, QuestionSpec, RuleSpec, get_rule_label, iter_leaves
from adjudge.core.serialization import State
from adjudge.rules.builders import ConditionLike, Rule, as_rule, build_async_predicate_error, validate_text
from adjudge.rules.code_fingerprints import FunctionsByLabel, find_changed_label, is_adjudge_function
from adjudge.rules.evaluation import AnswersByStage, EvaluationNode, build_judgment_records, evaluate_rule
from adjudge.rules.explanation import format_model_name
from adjudge.rules.judgments import Judgments

_MAX_ID_LENGTH = 48
_NO_ANSWERS = AnswersByStage({})
_RECERTIFY_HINT = "Certify again, or use another policy."


class RuleSet:
    """Rules by key, with an id for each distinct question. A sentence or a function is converted to a condition.

    If predicates alone make the rule at `guard_key` false, the other rules are not evaluated.
    """

    def __init__(self, rules: Mapping[str, Rule[Any] | ConditionLike], *, guard_key: str | None = None) -> None:
        if not rules:
            raise RuleError("Expected at least one rule to judge; got none.")
        self.rules = {validate_text(key, "A rule's key"): as_rule(rule) for key, rule in rules.items()}
        self.specs = frozendict({key: rule.spec for key, rule in self.rules.items()})
        self.guard_key = guard_key
        self.has_predicates = any(rule.predicates for rule in self.rules.values())
        self.question_ids: dict[str, str] = {}
        questions: dict[str, Question] = {}
        for key, spec in self.specs.items():
            for leaf in iter_leaves(spec):
                if isinstance(leaf, QuestionSpec) and leaf.question.key not in self.question_ids:
                    base_id = build_question_id(key if leaf is spec and leaf.name is None else get_rule_label(leaf))
                    self.question_ids[leaf.question.key] = question_id = make_unique_name(base_id, questions)
                    questions[question_id] = leaf.question
        self.questions: Mapping[str, Question] = frozendict(questions)

    @cached_property
    def description(self) -> str:
        return "\n".join(rule.describe() for rule in self.rules.values())


class SubjectEvaluation(NamedTuple):
    """The result of evaluating one subject's rules against the answers received so far.

    Attributes:
        judgments: The rules that have a verdict, decided or uncertain.
        refused_rules: By key, each remaining rule with the ids of the refused questions that its verdict needs.
        uncertain_questions: By id, the answered questions that make any rule uncertain. Empty unless there
            is a second model to escalate them to.
    """

    judgments: Judgments
    refused_rules: Mapping[str, tuple[str, ...]]
    uncertain_questions: Mapping[str, Question]


class SubjectEvaluator:
    """Evaluates a `RuleSet` for one subject. The constructor runs the predicates, which may reduce `questions`."""

    def __init__(self, rule_set: RuleSet, subject: object, policy: Policy, escalates_to: str | None = None) -> None:
        self._rule_set, self._subject, self._policy = rule_set, subject, policy
        self._specs, self._escalates_to = rule_set.specs, escalates_to
        self._predicate_results: dict[int, bool] = {}
        self.questions = self._find_required_questions() if rule_set.has_predicates else rule_set.questions

    def evaluate_rules(self, decision_id: str, requests: tuple[RequestRecord, ...]) -> SubjectEvaluation:
        answers, specs = AnswersByStage.from_requests(requests, self._escalates_to), self._specs
        question_ids = self._rule_set.question_ids
        evaluations = {key: self._evaluate_rule(key, answers) for key in specs}
        uncertain_questions: Mapping[str, Question] = {}
        if self._escalates_to is not None:
            leaves = (leaf for node in evaluations.values() for leaf in node.iter_uncertain_leaves())
            uncertain_questions = self._index_questions(leaf for leaf in leaves if leaf.answer is not None)
        refused_rules = {}
        if answers.refused_keys:
            for key, node in evaluations.items():
                if required_keys := node.find_unresolved_keys() & answers.refused_keys:
                    refused_rules[key] = tuple(sorted(question_ids[question_key] for question_key in required_keys))
            evaluations = {key: node for key, node in evaluations.items() if key not in refused_rules}
            specs = frozendict({key: specs[key] for key in evaluations})
        records = build_judgment_records(evaluations, decision_id, question_ids)
        evidence = Evidence(requests, specs, records, self._policy, self._escalates_to)
        judgments = Judgments(self._rule_set.rules, evaluations, decision_id, evidence)
        return SubjectEvaluation(judgments, refused_rules, uncertain_questions)

    def _find_required_questions(self) -> Mapping[str, Question]:
        guard_key = self._rule_set.guard_key
        if guard_key is not None and self._evaluate_rule(guard_key, _NO_ANSWERS).verdict is False:
            self._specs = frozendict({guard_key: self._specs[guard_key]})
        return self._index_questions(
            leaf for key in self._specs for leaf in self._evaluate_rule(key, _NO_ANSWERS).iter_active_leaves()
        )

    def _index_questions(self, leaves: Iterable[EvaluationNode]) -> Mapping[str, Question]:
        questions = [leaf.spec.question for leaf in leaves if isinstance(leaf.spec, QuestionSpec)]
        return frozendict({self._rule_set.question_ids[question.key]: question for question in questions})

    def _evaluate_rule(self, key: str, answers: AnswersByStage) -> EvaluationNode:
        get_predicate_result = partial(self._run_predicate, self._rule_set.rules[key].predicates)
        return evaluate_rule(self._specs[key], get_predicate_result, answers, self._policy.resolve_scope(key))

    def _run_predicate(self, predicates: tuple[Callable[[Any], object], ...], index: int) -> bool:
        """Run a predicate at most once per subject, even if several rules or evaluations use it."""
        function = predicates[index]
        if id(function) not in self._predicate_results:
            result = function(self._subject)
            if type(result) is not bool and inspect.isawaitable(result):
                if inspect.iscoroutine(result):
                    result.close()
                raise build_async_predicate_error(getattr(function, "__name__", type(function).__name__))
            self._predicate_results[id(function)] = bool(result)
        return self._predicate_results[id(function)]


@lru_cache(maxsize=1024)
def build_question_id(label: str) -> str:
    """Convert a rule's label to a question id that every known server accepts."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "_", label).strip("_")
    if label.isascii() and 0 < len(slug) <= _MAX_ID_LENGTH:
        return slug
    # The checksum distinguishes labels that differ only in the characters that the slug omits.
    return f"{slug[:_MAX_ID_LENGTH] or 'question'}_{zlib.crc32(label.encode()):08x}"


def make_unique_name(name: str, existing_names: Mapping[str, object]) -> str:
    if name not in existing_names:
        return name
    return next(candidate for suffix in count(2) if (candidate := f"{name}_{suffix}") not in existing_names)


def _serialize_spec(spec: RuleSpec) -> str:
    if isinstance(spec, QuestionSpec):
        return spec.question.key
    if isinstance(spec, CodeSpec):
        return f"code {spec.position} {spec.name!r}"
    return f"{spec.kind}({', '.join(_serialize_spec(part) for part in spec.parts)})"


def compute_rule_fingerprint(spec: RuleSpec) -> str:
    """Hash a rule's questions, structure and predicate names. The rule's name affects no verdict, so it is omitted."""
    return compute_text_fingerprint(_serialize_spec(spec))


def get_state_fields(state: State) -> tuple[str, ...]:
    """Return the keys of a mapping state. Any other state has none."""
    return tuple(state) if isinstance(state, Mapping) else ()


def collect_model_versions(requests: Iterable[RequestRecord]) -> set[str]:
    return {("then " if request.escalated else "") + format_model_name(request) for request in requests}


def match_certificates(policy: Policy, specs: Mapping[str, RuleSpec]) -> Policy:
    """Return `policy` with each certificate under its rule's key in `specs`, and without unmatched certificates."""
    certified_policies = {rule.certificate.rule: rule for rule in policy.rules.values() if rule.certificate}
    rules = dict(policy.drop_certificates().rules)
    for key, spec in specs.items():
        fingerprint = compute_rule_fingerprint(spec)
        if key in policy.certificates and policy.certificates[key].rule == fingerprint:
            rules[key] = policy.rules[key]
        elif fingerprint in certified_policies:
            rules.setdefault(key, certified_policies[fingerprint])
    return replace(policy, rules=rules)


def bind_certificates(policy: Policy, specs: Mapping[str, RuleSpec]) -> Policy:
    """Apply `match_certificates`. Raise `RuleError` if a certified rule has changed, or no certificate matches."""
    matched_policy = match_certificates(policy, specs)
    for key, spec in specs.items():
        if key not in matched_policy.certificates and any(name in policy.certificates for name in (key, spec.name)):
            raise RuleError(f'The rule "{key}" has changed since it was certified. {_RECERTIFY_HINT}')
    if not matched_policy.certificates:
        names_text = ", ".join(f'"{name}"' for name in policy.certificates)
        raise RuleError(
            f"This policy is certified for {names_text}, which is not the rule being run. {_RECERTIFY_HINT}"
        )
    return matched_policy


def get_user_functions(rule: Rule[Any], projection: Callable[[Any], object] | None) -> FunctionsByLabel:
    """Return the functions that a certificate of `rule` is bound to, by label."""
    functions = {f"predicate {ordinal}": function for ordinal, function in enumerate(rule.predicates, 1)}
    return functions if projection is None or is_adjudge_function(projection) else {"seen_as": projection, **functions}


def validate_certified_code(
    policy: Policy, rules: Mapping[str, Rule[Any]], projection: Callable[[Any], object] | None
) -> None:
    """Raise `RuleError` if `projection`, a predicate, or a value that they read differs from the certified one."""
    for key, certificate in policy.certificates.items():
        if certificate.code is None:
            continue
        functions = get_user_functions(rules[key], projection)
        if ("seen_as" in functions) != ("seen_as" in certificate.code):
            difference = "without seen_as, and has one" if "seen_as" in functions else "with seen_as, and has none"
            raise RuleError(f'"{key}" was certified {difference} now. {_RECERTIFY_HINT}')
        if label := find_changed_label(functions, certificate.code):
            message = f'The code or value of `{label}` has changed since "{key}" was certified.'
            raise RuleError(f"{message} {_RECERTIFY_HINT}")


def validate_certified_state(policy: Policy, state: State, escalates_to: str | None) -> None:
    """Raise `RuleError` if the fields of `state`, or the cascade's second model, differ from the certified ones."""
    for key, certificate in policy.certificates.items():
        if (fields := get_state_fields(state)) not in certificate.fields:
            expected = " or ".join(map(_format_fields, certificate.fields[:3])) or "rows that predicates decided"
            message = f'"{key}" was certified on {expected}, and the state now has {_format_fields(fields)}.'
            raise RuleError(f"{message} {_RECERTIFY_HINT}")
        if escalates_to != certificate.escalates_to:
            expected, actual = certificate.escalates_to or "no model", escalates_to or "no model"
            raise RuleError(f'"{key}" was certified escalating to {expected}, not to {actual}. {_RECERTIFY_HINT}')


def _format_fields(fields: tuple[str, ...]) -> str:
    return ", ".join(fields) or "plain text"
