"""The groups of flags that commands share. The `Attributes` of each class are its help text."""

import os
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

from cyclopts import Parameter

from adjudge.batch.rows import ColumnSelection, TableSubjects
from adjudge.cli.output import print_stderr
from adjudge.cli.parameters import (
    Date,
    Encoding,
    FilePath,
    Float,
    Fraction,
    Id,
    Name,
    PositiveInteger,
    Sheet,
    Text,
    Url,
    create_integer_parameter,
    define_flags,
)
from adjudge.cli.rules import RuleOptions
from adjudge.core.errors import InputError, ModelUnavailable, RuleError
from adjudge.core.policy import Policy, Thresholds
from adjudge.judge import Judge
from adjudge.ledger.ledger import Ledger
from adjudge.models.base import Device, Model, Request
from adjudge.models.hosted import SystemOne
from adjudge.models.local.artifacts import resolve_source
from adjudge.models.registry import MODEL_NAME_FORMATS, get_default_model_name, is_embedded_model_name
from adjudge.runtime.certificates import FlagValues, OutdatedCertificateError
from adjudge.storage.files import STATE_DIRECTORY, prepare_state_path
from adjudge.tables import FORMATS, open_table, read_text
from adjudge.tables.base import STDIN_PATH

CACHE_FILE_NAME = "cache.db"
CERTIFIED_MODEL_FIELDS = ("model", "base_url", "escalate_to", "escalate_base_url")

_LEDGER_FILE_NAME = "ledger.db"
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_MODEL_HELP = f"{MODEL_NAME_FORMATS}. A learned model is local/DIRECTORY. [default: ADJUDGE_MODEL, else local]"


@define_flags("Input")
class InputOptions:
    """The flags that select a file's rows and columns.

    Attributes:
        column: A column of the model's input. May repeat.
        id: The column that identifies a row.
        owner: The column that identifies the person whom a row is about.
        no_header: The first row is data. The columns are column_1, column_2, ...
        sample: Use only a random sample of the rows.
        seed: The random seed of --sample.
    """

    column: Annotated[list[str] | None, Parameter(metavar="NAME")] = None
    id: Name = None
    owner: Name = None
    sheet: Sheet = None
    format: Annotated[Name, Parameter(help=f"One of {', '.join(FORMATS)}. [default: detected]")] = None
    encoding: Encoding = None
    no_header: bool = False
    sample: PositiveInteger = None
    seed: Annotated[int, create_integer_parameter()] = 0

    @contextmanager
    def open_subjects(
        self, file: str, seen_as: Callable[[Any], object] | None, label_columns: Sequence[str] = ()
    ) -> Iterator[TableSubjects]:
        """Open and validate `file`, and yield its rows as subjects."""
        expected_columns = [*(self.column or ()), *filter(None, [self.id, self.owner]), *label_columns]
        with open_table(
            file,
            sheet=self.sheet,
            format=self.format,
            expected_columns=expected_columns,
            encoding=self.encoding,
            has_header=not self.no_header,
        ) as table:
            # A column that a flag or `seen_as` finds by name confirms that the first row is a header.
            if not expected_columns and (seen_as is None or len(table.columns) == 1):
                table.check_header()
            for note in table.notes:
                print_stderr(note)
            if seen_as and self.column:
                print_stderr("--column is set, so the rules' seen_as is not used.")
            selection = ColumnSelection(self.column, None if self.column else seen_as, self.id, self.owner)
            yield TableSubjects(table, selection, label_columns, sample_size=self.sample, seed=self.seed)


@define_flags("Thresholds")
class PolicyOptions:
    """The flags that set a policy.

    Attributes:
        yes_above: The minimum probability for a yes. [default: 0.9]
        no_below: The maximum probability for a no. [default: 0.1]
        choice_confidence: The minimum confidence for a choice. [default: 0.8]
        score_confidence: The minimum confidence for a level. [default: 0.8]
        policy: A policy file, as certify writes.
    """

    yes_above: Annotated[Fraction, Parameter(metavar="P")] = None
    no_below: Annotated[Fraction, Parameter(metavar="P")] = None
    choice_confidence: Annotated[Fraction, Parameter(metavar="C")] = None
    score_confidence: Annotated[Fraction, Parameter(metavar="C")] = None
    policy: FilePath = None

    def get_thresholds(self) -> Thresholds:
        return cast(Thresholds, {name: getattr(self, name) for name in Thresholds.__annotations__})

    def read_policy(self) -> Policy | None:
        """Read the file that --policy names, if any."""
        if self.policy is None:
            return None
        text = read_text(self.policy)
        try:
            return Policy.from_json(text)
        except InputError as error:
            raise InputError(f"{self.policy}: {error}") from None

    def override_policy(self, policy: Policy, keys: Collection[str] = ()) -> Policy:
        """Apply --policy and then the threshold flags to `policy`, for a run of the rules `keys`."""
        if (file_policy := self.read_policy()) is not None:
            policy = replace(file_policy, rules={**policy.rules, **file_policy.rules})
        thresholds = self.get_thresholds()
        if any(value is not None for value in thresholds.values()) and 0 < len(keys) <= len(policy.certificates):
            raise InputError("A certificate fixes its rule's thresholds. Omit the threshold flags, or --policy.")
        return policy.override(**thresholds)


@define_flags("Thresholds")
class PolicyChangeOptions(PolicyOptions):
    """The same flags for past decisions, where an omitted threshold has no default.

    Attributes:
        yes_above: The minimum probability for a yes.
        no_below: The maximum probability for a no.
        choice_confidence: The minimum confidence for a choice.
        score_confidence: The minimum confidence for a level.
        policy: A policy file, as certify writes.
    """


@define_flags("Model")
class ModelOptions:
    """The flags that configure the models. `learn` hides those without `show=True` from its help.

    Attributes:
        base_url: The URL of a System One server. Its key is read from ADJUDGE_API_KEY.
        escalate_to: A second model, for questions that the first leaves uncertain.
        escalate_base_url: The second model's System One server.
        device: The embedded model's device: cpu or cuda. [default: cpu]
        concurrency: The maximum number of requests in flight. [default: adaptive]
        timeout: The deadline of one request, including its retries.
        max_cost: Stop before the total cost exceeds this.
        no_cache: Neither read nor write cached answers.
    """

    model: Annotated[Name, Parameter(show=True, help=_MODEL_HELP)] = None
    base_url: Url = None
    escalate_to: Name = None
    escalate_base_url: Url = None
    device: Annotated[Name, Parameter(show=True)] = None
    concurrency: PositiveInteger = None
    timeout: Annotated[Float, Parameter(metavar="SECONDS")] = None
    max_cost: Annotated[Float, Parameter(metavar="DOLLARS")] = None
    no_cache: bool = False

    def create_judge(self, ledger: str | Path | None = None, tags: Mapping[str, str] | None = None) -> Judge:
        """Create a judge with these flags. Unless --no-cache is set, this creates the state directory."""
        if self.base_url and self.escalate_base_url and os.environ.get("ADJUDGE_API_KEY"):
            raise InputError("ADJUDGE_API_KEY would be sent to two servers. Use the library to set a key for each.")
        judge = Judge(
            _resolve_model(self.model, self.base_url),
            escalate_to=_resolve_model(self.escalate_to, self.escalate_base_url),
            cache=not self.no_cache and prepare_state_path(CACHE_FILE_NAME),
            concurrency=self.concurrency,
            timeout=self.timeout,
            device=cast(Device | None, self.device),
            max_cost=self.max_cost,
            ledger=ledger,
            tags=tags,
        )
        for model in judge.engine.models:
            if self.max_cost is not None and model.estimate(Request("", {})).cost is None:
                raise InputError(f"The price of {model.name} is unknown, so --max-cost cannot be enforced. Omit it.")
        return judge


def _resolve_model(name: str | None, base_url: str | None) -> str | Model | None:
    if base_url is not None:
        return SystemOne(base_url, name or "jev-latest", os.environ.get("ADJUDGE_API_KEY") or None)
    provider, _, source = (name or "").partition("/")
    if provider == "local" and source:
        try:
            resolve_source(source)
        except ModelUnavailable as error:
            raise InputError(str(error)) from None
    elif name and not is_embedded_model_name(name) and provider != "typesafe" and Path(name).is_dir():
        raise InputError(f"{name} is a directory. To use the model in it, write {shlex.quote(f'local/{name}')}")
    return name


@define_flags()
class LedgerOptions:
    """The flag that locates the ledger.

    Attributes:
        ledger: A file or a postgresql:// URL. [default: ADJUDGE_LEDGER, else .adjudge/ledger.db]
    """

    ledger: Annotated[str | None, Parameter(show=True, metavar="PATH_OR_URL")] = None

    def open_ledger(self) -> Ledger:
        return Ledger(self.ledger or _get_environment_ledger() or STATE_DIRECTORY / _LEDGER_FILE_NAME)


def _get_environment_ledger() -> str:
    return os.environ.get("ADJUDGE_LEDGER", "").strip()


@define_flags("Ledger")
class RecordingOptions(LedgerOptions):
    """The flags that control where and how decisions are recorded.

    Attributes:
        no_ledger: Record nothing.
        tag: Recorded with each decision. May repeat.
    """

    no_ledger: bool = False
    tag: Annotated[list[str] | None, Parameter(metavar="NAME=VALUE")] = None

    def create_judge(self, models: ModelOptions, file: str | None = None) -> Judge:
        """Create a judge that records its decisions, tagged with the name of `file`."""
        if self.no_ledger and self.ledger:
            raise InputError("--ledger and --no-ledger are mutually exclusive.")
        tags = {"file": os.fsencode(Path(file).name).decode(errors="replace")} if file else {}
        for tag in self.tag or ():
            name, separator, value = tag.partition("=")
            if not separator:
                raise InputError(f"--tag must have the form NAME=VALUE; got {tag!r}.")
            tags[name] = value
        if self.no_ledger:
            return models.create_judge(None, tags)
        location = self.ledger or _get_environment_ledger() or prepare_state_path(_LEDGER_FILE_NAME)
        return models.create_judge(location, tags)


@define_flags("Filters")
class FilterOptions:
    """The flags that select decisions from the ledger.

    Attributes:
        run: One run: its id or a prefix of it, last or previous.
        rule: Decisions of this rule.
        status: decided, uncertain or failed.
        verdict: true, false, an option or a level.
        subject: Decisions about this subject.
        owner: Decisions about this owner.
        since: At or after this date or time, in UTC.
        before: Before this date or time, in UTC.
        text: A substring of the model's input, or of an error.
    """

    run: Id = None
    rule: Annotated[str | None, Parameter(metavar="KEY")] = None
    status: Name = None
    verdict: Annotated[str | None, Parameter(metavar="VALUE")] = None
    subject: Id = None
    owner: Name = None
    since: Date = None
    before: Date = None
    text: Text = None

    def format_no_match(self, ledger: Ledger) -> str:
        """Return the message for filters that match no decision."""
        hint = " `adjudge log --runs` lists the rules." if self.rule else ""
        return f"No decision in {ledger.name} matches.{hint}{ledger.build_erasure_hint()}"


@define_flags()
class JudgingOptions:
    """The flags that `run`, `grade`, `certify` and `learn` share."""

    rows: InputOptions = InputOptions()
    rules: RuleOptions = RuleOptions()
    thresholds: PolicyOptions = PolicyOptions()
    models: ModelOptions = ModelOptions()
    recording: RecordingOptions = RecordingOptions()

    @contextmanager
    def open_judge(self, file: str | None) -> Iterator[Judge]:
        """Yield a judge whose ledger has been checked."""
        with self.recording.create_judge(self.models, file) as judge:
            judge.engine.open_ledger()
            try:
                yield judge
            except OutdatedCertificateError as error:
                raise RuleError(error.format_message(self._get_renewal_flags())) from None

    def list_input_paths(self, file: str | None) -> list[Path]:
        """Return the paths that an output must not replace. Load the rules first, because they may import modules."""
        names = [file, self.rules.rules, self.rules.options_file, self.thresholds.policy]
        paths = [STDIN_PATH if str(name) == "-" else Path(name) for name in names if name]
        state_files = (STATE_DIRECTORY / _LEDGER_FILE_NAME, STATE_DIRECTORY / CACHE_FILE_NAME)
        for database in filter(None, (self.recording.ledger, _get_environment_ledger(), *state_files)):
            paths += [Path(f"{database}{suffix}").expanduser() for suffix in _SQLITE_SUFFIXES]
        for name in (self.models.model or get_default_model_name(), self.models.escalate_to or ""):
            provider, _, directory = name.partition("/")
            if provider == "local" and directory:
                paths += Path(directory).expanduser().glob("*")
        if self.rules.rules and self.rules.rules.suffix.lower() == ".py":
            module_files = [str(getattr(module, "__dict__", {}).get("__file__")) for module in [*sys.modules.values()]]
            rules_directory = str(self.rules.rules.resolve().parent)
            paths += [Path(module_file) for module_file in module_files if module_file.startswith(rules_directory)]
        return paths

    def _get_renewal_flags(self) -> FlagValues:
        """Return the flags of this command that `certify` needs to renew its policy."""
        models = {name: getattr(self.models, name) for name in CERTIFIED_MODEL_FIELDS}
        flags = {"column": self.rows.column} | vars(self.rules) | models
        flags |= {"out": self.thresholds.policy, "overwrite": self.thresholds.policy is not None}
        return {name: value for name, value in flags.items() if value}
