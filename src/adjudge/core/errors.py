"""The exception hierarchy.

AdjudgeError
├── RuleError             a rule, expression or policy is invalid
├── InputError            a subject, file or setting is invalid
│   ├── BlankSubject      the subject is blank, so no request is sent
│   ├── NotInLedger       no decision matches, or it was erased
│   ├── SessionDumpError  a session has a value that a snapshot cannot store
│   └── SessionLoadError  a snapshot is corrupt, inconsistent or of a newer format
├── ModelError            one request failed; other requests may still succeed
│   ├── QuestionRefused   the model refused a question; `.result` has the other rules
│   ├── RequestTooLarge   the same questions may succeed in smaller requests
│   └── ModelUnavailable  no request can succeed, so the run stops
│       └── BudgetReached
├── StorageError          the cache or an output could not be written, so the run stops
│   └── LedgerError
│       └── ErasureUnfinished
├── IncompleteRun         some items of a query failed; `.result` has the others
├── UncertainOutputError  a template output is uncertain, and its type cannot represent that
└── TemplateError         a template is malformed; has its source location
"""

from typing import Any

from adjudge.core.formatting import escape_text


class AdjudgeError(Exception):
    """The base class of every error that adjudge raises."""


class RuleError(AdjudgeError, ValueError):
    """A rule, expression or policy is invalid."""


class InputError(AdjudgeError, ValueError):
    """A subject, file or setting is invalid."""


class BlankSubject(InputError):
    """The model's input would be empty, null or only whitespace."""


class NotInLedger(InputError):
    """The ledger has no matching decision, or the decision was erased."""


class SessionDumpError(InputError):
    """A session could not be saved. The target file is unchanged."""


class SessionLoadError(InputError):
    """A snapshot is invalid. No part of it was loaded."""


class ModelError(AdjudgeError):
    """A model returned no valid answer. This never counts as "no" or as "uncertain"."""


class RequestTooLarge(ModelError):
    """A request exceeds the model's input limit."""


class ModelUnavailable(ModelError):
    """No request can succeed: the API key is invalid, the credit is exhausted or the server is unreachable.

    Attributes:
        result: For a query, the `QueryResult` of the items that were judged before it stopped.
    """

    result: Any = None


class BudgetReached(ModelUnavailable):
    """The next request could increase the total cost above `max_cost`."""


class StorageError(AdjudgeError):
    """A cache, a ledger or an output file could not be opened or written."""


class LedgerError(StorageError):
    """The ledger could not be read or written."""


class ErasureUnfinished(LedgerError):
    """Erased content can no longer be read, but its bytes may remain until the erasure is run again."""


class IncompleteRun(AdjudgeError):
    """Some items of a query failed.

    Args:
        message: The error message.
        result: The `QueryResult`, with the failed items in `failed`.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class UncertainOutputError(AdjudgeError):
    """A template's output is uncertain under the policy, and its declared type cannot represent that.

    Args:
        message: The error message.
        judgment: The `Uncertain` judgment, with the output's `key`, the `decision_id` and the `evidence`.
    """

    def __init__(self, message: str, judgment: Any = None) -> None:
        super().__init__(message)
        self.judgment = judgment


class TemplateError(AdjudgeError):
    """A template is malformed.

    Args:
        problem: The error message, without the location.
        path: The file that contains the template, if known.
        line: The 1-based line number in `path`, if known.
        column: The 1-based column number, if known.
        text: The source text of that line.
    """

    def __init__(
        self, problem: str, path: str | None = None, line: int | None = None, column: int | None = None, text: str = ""
    ) -> None:
        super().__init__(problem)
        self.problem, self.path, self.line, self.column, self.text = problem, path, line, column, text

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.path, self.line, self.column) if part is not None)
        excerpt = f"\n    {escape_text(self.text, 200)}" if self.text else ""
        return f"{location}: {self.problem}{excerpt}".removeprefix(": ")
