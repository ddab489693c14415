"""Execution of a program's statements, and the backend that evaluates its blocks with a decision model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from adjudge.core.errors import BlankSubject, UncertainOutputError
from adjudge.core.evidence import DecisionInfo
from adjudge.core.identity import Identity
from adjudge.core.policy import Policy, Thresholds
from adjudge.core.questions import NoulAnswer, ScoreAnswer
from adjudge.core.state import is_blank
from adjudge.rules.builders import Condition
from adjudge.rules.explanation import format_guards
from adjudge.rules.judgments import Judgments
from adjudge.rules.ruleset import RuleSet
from adjudge.runtime.capture import OutputPath, get_active_buffers, iter_outputs, publish_records
from adjudge.runtime.engine import Engine
from adjudge.runtime.scheduling import Steps
from adjudge.runtime.task import Task, check_rule_names
from adjudge.templates.compiler import CompiledOutput, compile_outputs
from adjudge.templates.embedded_python import TemplateNamespace
from adjudge.templates.scope import Binding, BlockInputs, Scope, collect_inputs, format_substitution, make_unique_key
from adjudge.templates.syntax import (
    Assignment,
    BindingReference,
    Block,
    IfStatement,
    Program,
    PythonCode,
    ReturnStatement,
    Statement,
    Substitution,
    TemplateValue,
    walk_statements,
)

type BlockTypes = tuple[Any, ...]
"""The declared type of each output."""

type BlockResults = dict[str, tuple[Any, DecisionInfo | None]]
"""The value and evidence of each output, by name. A claim has one entry."""


class BlockBackend(Protocol):
    """Evaluates blocks with one kind of model."""

    def compile_block(self, block: Block, types: BlockTypes, mentions: tuple[str, ...]) -> object:
        """Prepare `block` without a request, or raise `TemplateError` if the model does not support `types`."""

    def evaluate_block(self, block: Block, types: BlockTypes, inputs: BlockInputs, scope: Scope) -> Steps[BlockResults]:
        """Send `block` to the model in one call."""


class Interpreter:
    """Executes one program once."""

    def __init__(self, backend: BlockBackend, namespace: TemplateNamespace) -> None:
        self._backend, self._namespace = backend, namespace

    def run_program(self, program: Program, scope: Scope, *, should_validate: bool = True) -> Steps[Any]:
        try:
            if program.prelude is not None:
                self._namespace.evaluate_code(program.prelude, scope, is_prelude=True)
            if should_validate:
                self._validate_blocks(program, scope)
            return_tuple = yield from self._execute_statements(program.statements, scope)
        finally:
            self._namespace.is_finished = True
        return return_tuple[0] if return_tuple else None

    def _validate_blocks(self, program: Program, scope: Scope) -> None:
        """Compile each block whose types are already known, so that an invalid one fails before any request."""
        dynamic_names: set[str] = set()
        initial_names = set(scope.bindings)
        for statement in walk_statements(program.statements):
            if isinstance(statement, Block):
                if not any(output.type.names & dynamic_names for output in statement.outputs if output.type):
                    mentions = collect_inputs(statement, lambda _: "").mentions
                    with suppress(NameError):
                        self._backend.compile_block(statement, self._evaluate_types(statement, scope), mentions)
                dynamic_names.update(output.name for output in statement.outputs)
            elif isinstance(statement, Assignment):
                dynamic_names.add(statement.target.name)
            else:
                # Python code can change any binding, and a branch can guard a type against an invalid argument.
                dynamic_names |= initial_names
                initial_names.clear()

    def _execute_statements(self, statements: Sequence[Statement], scope: Scope) -> Steps[tuple[Any] | None]:
        """Execute `statements`, and return `(value,)` if one of them returns a value."""
        for statement in statements:
            if isinstance(statement, Block):
                types = self._evaluate_types(statement, scope)
                results = yield from self._evaluate_block(statement, types, scope)
                for (name, (value, info)), declared_type in zip(results.items(), types, strict=True):
                    scope.bindings[name] = Binding.from_output(value, declared_type, info)
            elif isinstance(statement, ReturnStatement):
                return (self._evaluate_value(statement.value, scope),)
            elif isinstance(statement, Assignment):
                self._execute_assignment(statement, scope)
            elif isinstance(statement, IfStatement):
                is_true = yield from self._evaluate_test(statement.test, scope)
                body = statement.then_body if is_true else statement.else_body
                if return_tuple := (yield from self._execute_statements(body, Scope({}, scope))):
                    return return_tuple
            else:
                self._namespace.evaluate_code(statement, scope)
        return None

    def _execute_assignment(self, assignment: Assignment, scope: Scope) -> None:
        name, type_expression = assignment.target.name, assignment.target.type
        if assignment.is_declaration:
            declared_type = Any if type_expression is None else self._namespace.evaluate_code(type_expression, scope)
            scope.declare_binding(name, self._evaluate_value(assignment.value, scope), declared_type)
        else:
            scope[name]  # Raises NameError before the value is evaluated.
            scope.assign_value(name, self._evaluate_value(assignment.value, scope))

    def _evaluate_types(self, block: Block, scope: Scope) -> BlockTypes:
        return tuple(
            [self._namespace.evaluate_code(output.type, scope) if output.type else str for output in block.outputs]
        )

    def _evaluate_block(self, block: Block, types: BlockTypes, scope: Scope) -> Steps[BlockResults]:
        inputs = collect_inputs(block, partial(self._evaluate_substitution, scope))
        return self._backend.evaluate_block(block, types, inputs, scope)

    def _evaluate_substitution(self, scope: Scope, substitution: Substitution) -> object:
        if isinstance(substitution, BindingReference):
            return scope[substitution.name].value
        return self._namespace.evaluate_code(substitution.expression, scope)

    def _evaluate_test(self, test: PythonCode | Block, scope: Scope) -> Steps[bool]:
        if isinstance(test, Block):
            result, _ = (yield from self._evaluate_block(test, (), scope))["claim"]
        else:
            result = self._namespace.evaluate_code(test, scope)
        if type(result) is not bool:
            raise TypeError(
                f"`{test.location.text}` must evaluate to True or False; got {type(result).__name__}. "
                "Write a comparison, such as `answer is True`."
            )
        return result

    def _evaluate_value(self, value: TemplateValue, scope: Scope) -> object:
        if isinstance(value, PythonCode):
            return self._namespace.evaluate_code(value, scope)
        return "".join(
            format_substitution(self._evaluate_substitution(scope, segment), segment)
            if isinstance(segment, Substitution)
            else str(segment)
            for segment in value
        )


@dataclass(frozen=True)
class _CompiledBlock:
    """A block's task. `context` is extra state, and `required_keys` name the rules that must be decided."""

    cache_key: tuple[BlockTypes, tuple[str, ...]]
    task: Task
    outputs: Mapping[str, CompiledOutput]
    output_paths: Mapping[str, Sequence[OutputPath]]
    context: Mapping[str, str]
    required_keys: Sequence[str]


@dataclass(frozen=True)
class DecisionBackend:
    """Evaluates blocks with the same engine as expressions. A block is recompiled if its types or mentions change.

    Attributes:
        engine: The engine that judges each block.
        policy: The thresholds of every rule that is not forced.
        get_identity: Returns the identity under which the ledger records a block's decision.
        threshold: The probability that forces a `bool`, a list label or a claim.
        on_uncertain: "most_likely" forces every output that cannot represent uncertainty.
    """

    engine: Engine
    policy: Policy
    get_identity: Callable[[Scope], Identity] | None
    threshold: float | None
    on_uncertain: str | None
    _compiled_blocks: WeakKeyDictionary[Block, _CompiledBlock] = field(default_factory=WeakKeyDictionary)

    def compile_block(self, block: Block, types: BlockTypes, mentions: tuple[str, ...]) -> _CompiledBlock:
        if (compiled_block := self._compiled_blocks.get(block)) and compiled_block.cache_key == (types, mentions):
            return compiled_block
        outputs, context = compile_outputs(block, types, mentions)
        output_rules = [rule for output in outputs.values() for rule in output.rules]
        rules = RuleSet({path.key: rule for path, rule, _ in output_rules})
        # Check before adding the overrides: their names always match, which would suppress the warning.
        check_rule_names(self.policy, rules)
        required_rules = {path.key: rule for path, rule, is_decision_required in output_rules if is_decision_required}
        overrides = {key: override for key, rule in required_rules.items() if (override := self._get_override(rule))}
        compiled_block = self._compiled_blocks[block] = _CompiledBlock(
            cache_key=(types, mentions),
            task=self.engine.create_task(rules, self.policy.override_rules(overrides), is_captured=False),
            outputs=outputs,
            output_paths={name: [rule.path for rule in output.rules] for name, output in outputs.items()},
            context={make_unique_key("context", block): context} if context else {},
            required_keys=list(required_rules),
        )
        return compiled_block

    def evaluate_block(self, block: Block, types: BlockTypes, inputs: BlockInputs, scope: Scope) -> Steps[BlockResults]:
        compiled_block, capture_buffers = self.compile_block(block, types, inputs.mentions), get_active_buffers()
        # The engine cannot detect blank inputs once the context is part of the state.
        if compiled_block.context and is_blank(inputs.state):
            raise BlankSubject("Every input of the block is blank.")
        task = compiled_block.task
        if self.get_identity is not None:
            identity = self.get_identity(scope)
            task = replace(task, identity_resolver=lambda _: identity)
        judgments = yield from self.engine.judge_subject(task, {**inputs.state, **compiled_block.context})
        uncertain_keys = [key for key in compiled_block.required_keys if not judgments.evaluations[key].is_decided]
        values = [] if uncertain_keys else [output.build_value(judgments) for output in compiled_block.outputs.values()]
        paths, model_name = compiled_block.output_paths, self.engine.model.full_name
        records = list(iter_outputs(judgments, paths, inputs.origin, model_name)) if block.outputs else []
        # An uncertain output is a completed decision, so it is captured before the error is raised.
        if capture_buffers and records:
            publish_records(capture_buffers, [record.info for record in records if record.is_cache_miss])
        if uncertain_keys:
            raise _build_uncertain_error(block, judgments, uncertain_keys[0])
        infos = [record.info for record in records] if block.outputs else [None]
        return dict(zip(compiled_block.outputs, zip(values, infos, strict=True), strict=True))

    def _get_override(self, rule: object) -> Thresholds:
        """Return the thresholds under which `rule` is never uncertain, or `{}` if the settings do not force it."""
        if not isinstance(rule, Condition):
            return {"choice_confidence": 0.0, "score_confidence": 0.0} if self.on_uncertain == "most_likely" else {}
        threshold = 0.5 if self.threshold is None and self.on_uncertain == "most_likely" else self.threshold
        return {} if threshold is None else {"yes_above": threshold, "no_below": threshold}


def _build_uncertain_error(block: Block, judgments: Judgments, key: str) -> UncertainOutputError:
    evaluation = judgments.evaluations[key]
    answer, policy = evaluation.answer, evaluation.policy
    if isinstance(answer, NoulAnswer):
        reason = (
            f"P(yes) is {answer.probability:.4g}, between no_below={policy.noul.no_below:g} and "
            f"yes_above={policy.noul.yes_above:g}. To handle this case, use an output of type Truth or Judgment[bool]. "
            'To force a value, pass threshold= or on_uncertain="most_likely".'
        )
    else:
        kind, kind_policy = ("score", policy.score) if isinstance(answer, ScoreAnswer) else ("choice", policy.choice)
        reason = (
            f"its confidence is {evaluation.confidence:.4g}, below {kind}_confidence={kind_policy.min_confidence:g}. "
            'To handle this case, declare it as Judgment[T]. To force a value, pass on_uncertain="most_likely".'
        )
    label = f'The output "{key}"' if block.outputs else "The claim of `> if:`"
    guards_text = "".join(f" ({text})" for text in format_guards(evaluation))
    message = f"{label} is uncertain: {reason}{guards_text}"
    return UncertainOutputError(str(block.location.build_error(message)), judgments[key])
