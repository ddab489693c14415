import subprocess
import sys

import pytest

import adjudge

PUBLIC_NAMES = """
UNCERTAIN AdjudgeError BaseModel BlankSubject BudgetReached ChoiceAnswer Condition Decided Decision
Evidence IncompleteRun InputError Judge Judgment Judgments LedgerError LocalModel Measurement Model
ModelError ModelUnavailable NoulAnswer Outcome Plan Policy QueryResult Reply Request RequestTooLarge Rule
RuleError RuleSpec Scale ScoreAnswer Selection StorageError SystemOne TemplateError Truth Uncertain Usage
all_of any_of choose_from configure each given is_decided means predicate scale truth_of
BooleanCriteria ChoiceCriteria DecisionCapture DecisionInfo DecisionSource InteractiveSession Probability
Rubric SessionDumpError SessionLoadError capture_decisions decision_info query
ErasureUnfinished Ledger NotInLedger Recorded Certificate Fixture Report certify grade html_report
LearningReport learn
decide QuestionRefused UncertainOutputError Guard SupportingSentence
"""
LAZY_MODULES = """
numpy onnx onnxruntime tokenizers huggingface_hub torch httpx httpx2 typesafe_sdk http.client sqlite3
sqlalchemy psycopg pandas polars pyarrow narwhals ray starlette uvicorn jinja2 cyclopts rich pydantic lark
tqdm opentelemetry scipy sklearn
"""


def test_public_names():
    assert sorted(adjudge.__all__) == sorted(PUBLIC_NAMES.split())
    assert [name for name in adjudge.__all__ if not hasattr(adjudge, name)] == []


def test_errors_share_base_class():
    classes = [value for name in adjudge.__all__ if isinstance(value := getattr(adjudge, name), type)]
    error_classes = {cls for cls in classes if issubclass(cls, Exception)}

    assert adjudge.RuleError in error_classes
    assert [cls for cls in error_classes if not issubclass(cls, adjudge.AdjudgeError)] == []


@pytest.mark.parametrize(
    "statement", ["", "from adjudge import *", "adjudge.given('text').when('It is a test.').plan()"]
)
def test_import_loads_no_lazy_module(statement):
    program = f"import sys, adjudge\n{statement}\nprint(*sys.modules)"

    stdout = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    assert set(stdout.split()) & set(LAZY_MODULES.split()) == set()
