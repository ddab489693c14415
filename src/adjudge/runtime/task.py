"""A task, which is the rules, policy and callbacks of a run, and the check of a policy's rule names."""

import atexit
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from traceback import walk_stack
from typing import Any

from adjudge.core.identity import Identity
from adjudge.core.policy import Policy
from adjudge.core.questions import CompoundSpec, RuleSpec
from adjudge.rules.ruleset import RuleSet

# A policy is shared by calls that each use some of its rules, so names are tracked across calls.
_declared_rule_names: set[str] = set()
_deferred_warnings: dict[str, tuple[str, str, int]] = {}


@dataclass(frozen=True, slots=True)
class Task:
    """The input of a run, apart from its subjects. `Engine.create_task` builds one and documents its fields."""

    rules: RuleSet
    policy: Policy
    projection: Callable[[Any], object] | None
    identity_resolver: Callable[[Any], Identity] | None
    purpose: str | None
    should_isolate_code_errors: bool
    is_captured: bool

    def project_subject(self, subject: object) -> object:
        return subject if self.projection is None else self.projection(subject)


def declare_rule_names(names: Iterable[str]) -> None:
    """Record that rules with these names exist, although no task may have used them yet."""
    _declared_rule_names.update(names)


def check_rule_names(policy: Policy, rules: RuleSet) -> None:
    """Warn once about each name in `policy.rules` that no rule of this process has used yet.

    A later call may still use that rule. So if other names of the policy have matched and this one resembles
    none in `rules`, the warning is deferred until the process exits.
    """
    if policy.rules.keys() <= _declared_rule_names:
        return
    rule_names = dict.fromkeys(chain(rules.specs, *map(_iter_rule_names, rules.specs.values())))
    declare_rule_names(policy.rules.keys() & rule_names.keys())
    has_match = not _declared_rule_names.isdisjoint(policy.rules)
    unconfigured_names = [name.casefold() for name in rule_names if name not in policy.rules]
    for name, rule_policy in policy.rules.items():
        if name in _declared_rule_names or not rule_policy.claim_warning():
            continue
        quoted_names = ", ".join(f'"{rule_name}"' for rule_name in rule_names)
        message = (
            f'The policy has thresholds for "{name}", but no rule evaluated in this process has that name or key. '
            f"The rule names in this call are: {quoted_names}."
        )
        frames = [frame for frame, _ in walk_stack(sys._getframe())]
        is_internal_by_depth = [frame.f_globals.get("__name__", "").startswith("adjudge.") for frame in frames]
        depth = is_internal_by_depth.index(False) if False in is_internal_by_depth else 0
        if has_match and not get_close_matches(name.casefold(), unconfigured_names):
            _deferred_warnings[name] = message, frames[depth].f_code.co_filename, frames[depth].f_lineno
        else:
            warnings.warn(message, RuntimeWarning, stacklevel=depth + 1)


def _iter_rule_names(spec: RuleSpec) -> Iterator[str]:
    if spec.name is not None:
        yield spec.name
    for part in spec.parts if isinstance(spec, CompoundSpec) else ():
        yield from _iter_rule_names(part)


@atexit.register
def _emit_deferred_warnings() -> None:
    for name, (message, filename, line_number) in _deferred_warnings.items():
        if name not in _declared_rule_names:
            warnings.warn_explicit(message, RuntimeWarning, filename, line_number)
