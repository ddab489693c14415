"""`InteractiveSession`: template fragments that run one at a time on persistent bindings."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

from adjudge.core.errors import InputError
from adjudge.core.evidence import DecisionInfo
from adjudge.core.policy import Policy
from adjudge.judge import Judge, collect_keywords, get_default_judge
from adjudge.runtime.engine import CacheSetting
from adjudge.runtime.scheduling import run_blocking
from adjudge.templates.decorator import TemplateSettings
from adjudge.templates.embedded_python import TemplateNamespace
from adjudge.templates.interpreter import Interpreter
from adjudge.templates.scope import Scope
from adjudge.templates.syntax import ReturnStatement, split_fragment, walk_statements


class InteractiveSession:
    """Runs template fragments one at a time, and retains their bindings between fragments.

    The settings are fixed at construction. A session is a context manager that closes on exit. Its methods raise
    `RuntimeError` while a fragment is running and, except for `close`, after it is closed.

    Args:
        judge: The judge that supplies the ledger and every omitted setting. Defaults to that of `adjudge.configure`.
        model: A decision model, as `Judge` accepts it, or a generative one: `"provider:name"` or a Pydantic AI model.
        adapter: `"pydantic"` is accepted for compatibility with Kedi, and has no effect.
        threshold: Forces each `bool`, list label and claim: true above this probability, and otherwise false.
        on_uncertain: The behaviour for an uncertain output whose type cannot represent that. `"raise"`, the default,
            raises `UncertainOutputError`, and `"most_likely"` returns the most probable value.
        policy: The thresholds under which outputs and claims are decided.
        cache: The answer cache, as `Judge` accepts it.
        identified_by: The binding that contains the subject's id for the ledger, or a field path such as `"ticket.id"`.
        owner: The binding or field path that identifies the person whom the subject is about, for erasure.

    Raises:
        InputError: A setting is invalid, or `model` is generative and the `pydantic-ai` extra is not installed.
    """

    def __init__(
        self,
        *,
        judge: Judge | None = None,
        model: Any = None,
        adapter: Literal["pydantic"] | None = None,
        threshold: float | None = None,
        on_uncertain: Literal["raise", "most_likely"] | None = None,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        identified_by: str | None = None,
        owner: str | None = None,
    ) -> None:
        self._settings = TemplateSettings(**collect_keywords(locals(), "judge"))
        self._backend = self._settings.create_backend((judge or get_default_judge()).engine)
        self._scope = Scope({})
        self._prelude_globals: dict[str, Any] = {}
        self._source_names: dict[str, None] = {}  # An ordered set.
        self._lock = threading.RLock()
        self._is_running = self._is_closed = False

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        judge: Judge | None = None,
        model: Any = None,
        adapter: Literal["pydantic"] | None = None,
        threshold: float | None = None,
        on_uncertain: Literal["raise", "most_likely"] | None = None,
        policy: Policy | None = None,
        cache: CacheSetting = None,
        identified_by: str | None = None,
        owner: str | None = None,
    ) -> Self:
        """Create a session from a snapshot, without running any code or sending any request.

        A snapshot stores no settings. The keywords are those of `InteractiveSession`, and apply to later fragments.

        Args:
            path: A file that `dump` wrote.
            judge: The judge that supplies the ledger and every omitted setting.
            model: A decision model or a generative model.
            adapter: `"pydantic"` is accepted, and has no effect.
            threshold: The probability above which a `bool`, list label or claim is true.
            on_uncertain: `"raise"` or `"most_likely"`.
            policy: The thresholds under which outputs and claims are decided.
            cache: The answer cache.
            identified_by: The binding or field path of the subject's id.
            owner: The binding or field path of the subject's owner.

        Returns:
            A session with the snapshot's bindings, declared types, evidence and fragment names.

        Raises:
            SessionLoadError: The file is unreadable, corrupt, not a snapshot, or of a newer format version.
            InputError: A setting is invalid.
        """
        keywords = collect_keywords(locals(), "path")
        from adjudge.templates.snapshots import read_snapshot

        snapshot = read_snapshot(Path(path))
        session = cls(**keywords)
        session._scope, session._source_names = Scope(snapshot.bindings), dict.fromkeys(snapshot.source_names)
        return session

    def bind(self, /, **values: object) -> None:
        """Declare bindings. Use this method for untrusted text, because a value is never parsed.

        Args:
            **values: The value of each binding, by name. An existing binding is replaced.
        """
        with self._lock_idle_session():
            for name, value in values.items():
                self._scope.declare_binding(name, value)

    def execute(self, source: str, *, source_name: str | None = None) -> None:
        """Run one fragment. If it fails, the statements that completed remain in effect.

        Args:
            source: Template text without the `kedi` line. Its Python is not sandboxed, and it cannot return a value.
            source_name: The path that errors and evidence report. Defaults to `"<interactive:N>"`.

        Raises:
            InputError: A fragment named `source_name` has already run, or an input is blank or unsupported.
            TemplateError: `source` is malformed, or the model does not support an output's type.
            UncertainOutputError: An output or claim is uncertain, and its type cannot represent that.
            ModelError: The model returned no valid answer.
        """
        from adjudge.templates.parser import parse_template

        with self._lock_idle_session():
            self._is_running = True
        try:
            name = self._generate_source_name() if source_name is None else source_name
            if name in self._source_names:
                raise InputError(f"source_name must be unique in a session; a fragment named {name!r} has already run.")
            program = parse_template(split_fragment(source, name))
            for statement in walk_statements(program.statements):
                if isinstance(statement, ReturnStatement):
                    raise statement.location.build_error("A fragment cannot return. Bind a name, then call value().")
            self._settings.validate_program(program)
            self._source_names[name] = None
            interpreter = Interpreter(self._backend, TemplateNamespace({}, self._prelude_globals))
            run_blocking(interpreter.run_program(program, self._scope))
        finally:
            self._is_running = False

    def value(self, name: str) -> Any:
        """Return the value of a binding.

        Args:
            name: The name of a top-level binding.

        Returns:
            The value itself, not a copy.

        Raises:
            NameError: No binding has this name.
        """
        with self._lock_idle_session():
            return self._scope[name].value

    def decision_info(self, name: str) -> DecisionInfo | None:
        """Return the evidence of an output.

        Args:
            name: The name of a top-level binding.

        Returns:
            The evidence, or `None` if the binding is not a decision model's output, or was assigned or mutated since.

        Raises:
            NameError: No binding has this name.
        """
        with self._lock_idle_session():
            return self._scope[name].info

    def dump(self, path: str | os.PathLike[str]) -> Path:
        """Write the bindings and their evidence to a JSON snapshot. Values are not encrypted.

        Args:
            path: The file to create or replace atomically. Its mode is set to 0600.

        Returns:
            `path`, as a `Path`.

        Raises:
            SessionDumpError: A value cannot be serialised, or the file cannot be written. The file is unchanged.
        """
        from adjudge.templates.snapshots import Snapshot, write_snapshot

        with self._lock_idle_session():
            write_snapshot(Snapshot(self._scope.bindings, list(self._source_names)), Path(path), self._prelude_globals)
        return Path(path)

    def close(self) -> None:
        """Discard the bindings, and leave the judge open. A second call has no effect."""
        if not self._is_closed:
            with self._lock_idle_session():
                self._scope, self._prelude_globals, self._is_closed = Scope({}), {}, True

    def __enter__(self) -> Self:
        with self._lock_idle_session():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate_source_name(self) -> str:
        names = (f"<interactive:{fragment_number}>" for fragment_number in count(len(self._source_names) + 1))
        return next(name for name in names if name not in self._source_names)

    @contextmanager
    def _lock_idle_session(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The session is closed. Create a new InteractiveSession.")
            if self._is_running:
                raise RuntimeError("The session is running a fragment. Wait for it, or use adjudge.decision_info().")
            yield
