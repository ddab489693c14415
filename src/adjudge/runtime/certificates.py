"""Check that the certified model versions answered, and explain how to renew a certificate if they did not."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from frozendict import frozendict

from adjudge.core.errors import RuleError
from adjudge.core.evidence import Evidence
from adjudge.core.policy import Goal, Policy
from adjudge.models.base import BaseModel
from adjudge.models.registry import format_model_argument
from adjudge.rules.ruleset import collect_model_versions

type FlagValues = Mapping[str, object]
"""The values of `adjudge certify` flags, by keyword. A list repeats its flag, and `True` has no argument."""

_PREVIOUS_DEFAULT_NAME = "deberta-v3-base-zeroshot-v2.0"
_MODEL_CHANGE_REASON = "the embedded model has changed"
_EMBEDDED_VERSION_PATTERN = re.compile(
    r"(?P<stage>then )?local/(?P<name>.+?)(?P<multilingual>-multilingual)?(?P<precision>-int8|-fp32)?-[0-9a-f]{8}"
)
# Each flag of the caller, and the inferred flag that it makes invalid.
_SUPERSEDED_KEYWORDS = {
    "when": "rules",
    "choose": "rules",
    "measure": "rules",
    "base_url": "model",
    "escalate_base_url": "escalate_to",
}


class OutdatedCertificateError(RuleError):
    """The embedded model's version differs from the certified one, so no model name selects the certified version."""

    def __init__(self, description: str, flags: FlagValues = frozendict()) -> None:
        self._description, self._flags = description, flags
        super().__init__(self.format_message({}))

    def format_message(self, caller_flags: FlagValues) -> str:
        """Return the message, with `caller_flags` instead of the placeholders in its command."""
        superseded_keywords = {_SUPERSEDED_KEYWORDS.get(keyword) for keyword in caller_flags}
        flags = {keyword: value for keyword, value in self._flags.items() if keyword not in superseded_keywords}
        flags |= caller_flags
        arguments = [
            f"--{keyword.replace('_', '-')}" + ("" if item is True else f" {shlex.quote(str(item))}")
            for keyword, value in flags.items()
            for item in (value if isinstance(value, list) else [value])
        ]
        python_hint = "" if caller_flags else " In Python, call `certify` again. On the command line:"
        return (
            f"{self._description} Renew the certificate on a labelled random sample.{python_hint}\n"
            f"  adjudge certify SAMPLE_FILE {' '.join(arguments)}"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._description, self._flags)


def validate_certified_escalation(policy: Policy, models: Sequence[BaseModel]) -> None:
    """Raise `OutdatedCertificateError` if a cascade was certified with the previous default as its second model."""
    for key, certificate in policy.certificates.items():
        if (
            certificate.escalates_to == f"local/{_PREVIOUS_DEFAULT_NAME}"
            and models[1:]
            and models[1].provider == "local"
        ):
            raise OutdatedCertificateError(
                f'"{key}" was certified escalating to {certificate.escalates_to}, and {_MODEL_CHANGE_REASON} since.',
                _build_renewal_flags(policy, models),
            )


def validate_certified_models(evidence: Evidence, models: Sequence[BaseModel]) -> None:
    """Raise `RuleError` if a model version that is not in a rule's certificate answered one of its questions."""
    for key, certificate in evidence.policy.certificates.items():
        records = [record for record in evidence.judgments if record.rule == key]
        question_ids = {record.question_id for record in records if record.kind != "code"}
        requests = (request for request in evidence.requests if question_ids & request.questions.keys())
        if uncertified_versions := collect_model_versions(requests) - set(certificate.models):
            version = min(uncertified_versions)
            description = f'"{key}" was certified with {", ".join(certificate.models)}, and {version} answered'
            if reason := _describe_version_change(certificate.models, version):
                flags = _build_renewal_flags(evidence.policy, models)
                raise OutdatedCertificateError(f"{description}: {reason}.", flags)
            raise RuleError(f"{description}. Name the model that you certified, or certify again.")


def _describe_version_change(certified_versions: Iterable[str], version: str) -> str | None:
    """Return why an embedded model's version changed, or `None` if `version` belongs to a different model."""
    if not (current_match := _EMBEDDED_VERSION_PATTERN.fullmatch(version)):
        return None
    for certified_match in filter(None, map(_EMBEDDED_VERSION_PATTERN.fullmatch, certified_versions)):
        if certified_match["stage"] != current_match["stage"]:
            continue
        if certified_match["name"] == _PREVIOUS_DEFAULT_NAME != current_match["name"]:
            return _MODEL_CHANGE_REASON
        if certified_match.group("name", "precision") != current_match.group("name", "precision"):
            continue
        if certified_match["multilingual"] == current_match["multilingual"]:
            return _MODEL_CHANGE_REASON
        if current_match["multilingual"]:
            return f"{_MODEL_CHANGE_REASON}, because the multilingual models were installed"
        return "the multilingual models are not installed here, and `adjudge download --multilingual` installs them"
    return None


def _build_renewal_flags(policy: Policy, models: Sequence[BaseModel]) -> FlagValues:
    """Return the flags that certify every rule of `policy` again, with placeholders for the unknown values."""
    flags: dict[str, object] = {
        "column": list(next(iter(policy.certificates.values())).columns or ()),
        "rules": "RULES_FILE",
        "label": [f"{key}=LABEL_COLUMN" for key in policy.certificates],
    }
    default_goal = asdict(Goal())
    for certificate in policy.certificates.values():
        flags |= {name: value for name, value in asdict(certificate.goal).items() if value != default_goal[name]}
    flags |= zip(("model", "escalate_to"), map(format_model_argument, models), strict=False)
    return flags | {"out": "POLICY_FILE"}
