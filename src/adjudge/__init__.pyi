from .core.answers import ChoiceAnswer, NoulAnswer, ScoreAnswer, Usage
from .core.errors import (
    AdjudgeError,
    BlankSubject,
    BudgetReached,
    ErasureUnfinished,
    IncompleteRun,
    InputError,
    LedgerError,
    ModelError,
    ModelUnavailable,
    NotInLedger,
    RequestTooLarge,
    RuleError,
    SessionDumpError,
    SessionLoadError,
    StorageError,
    TemplateError,
    UncertainOutputError,
)
from .core.evidence import Evidence
from .core.info import DecisionInfo, DecisionSource
from .core.policy import Policy
from .core.recorded import Recorded
from .core.spec import RuleSpec
from .core.truth import UNCERTAIN, Truth
from .expressions.branches import Decision
from .expressions.results import QueryResult
from .judge import Judge, certify, configure, decide, each, given, grade, learn, query
from .models.hosted import SystemOne
from .models.local import LocalModel
from .models.protocol import BaseModel, Model, Reply, Request
from .quality.certificate import Certificate
from .quality.fixtures import Fixture
from .quality.learning.report import LearningReport
from .quality.report import Report
from .rules.conditions import Condition, all_of, any_of, means, predicate
from .rules.judgments import Decided, Judgment, Judgments, Uncertain, is_decided, truth_of
from .rules.rule import Rule
from .rules.scales import Measurement, Scale, scale
from .rules.selections import Selection, choose_from
from .runtime.capture import DecisionCapture, capture_decisions
from .runtime.outcome import Outcome, QuestionRefused
from .runtime.plan import Plan
from .session import InteractiveSession
from .storage.ledger.ledger import Ledger
from .templates.markers import BooleanCriteria, ChoiceCriteria, Probability, Rubric
from .templates.namespace import decision_info
from .web.report import html_report

__all__ = [
    "UNCERTAIN",
    "AdjudgeError",
    "BaseModel",
    "BlankSubject",
    "BooleanCriteria",
    "BudgetReached",
    "Certificate",
    "ChoiceAnswer",
    "ChoiceCriteria",
    "Condition",
    "Decided",
    "Decision",
    "DecisionCapture",
    "DecisionInfo",
    "DecisionSource",
    "ErasureUnfinished",
    "Evidence",
    "Fixture",
    "IncompleteRun",
    "InputError",
    "InteractiveSession",
    "Judge",
    "Judgment",
    "Judgments",
    "LearningReport",
    "Ledger",
    "LedgerError",
    "LocalModel",
    "Measurement",
    "Model",
    "ModelError",
    "ModelUnavailable",
    "NotInLedger",
    "NoulAnswer",
    "Outcome",
    "Plan",
    "Policy",
    "Probability",
    "QueryResult",
    "QuestionRefused",
    "Recorded",
    "Reply",
    "Report",
    "Request",
    "RequestTooLarge",
    "Rubric",
    "Rule",
    "RuleError",
    "RuleSpec",
    "Scale",
    "ScoreAnswer",
    "Selection",
    "SessionDumpError",
    "SessionLoadError",
    "StorageError",
    "SystemOne",
    "TemplateError",
    "Truth",
    "Uncertain",
    "UncertainOutputError",
    "Usage",
    "all_of",
    "any_of",
    "capture_decisions",
    "certify",
    "choose_from",
    "configure",
    "decide",
    "decision_info",
    "each",
    "given",
    "grade",
    "html_report",
    "is_decided",
    "learn",
    "means",
    "predicate",
    "query",
    "scale",
    "truth_of",
]
