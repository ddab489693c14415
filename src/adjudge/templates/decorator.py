"""The `query` decorator, and the settings that it shares with `InteractiveSession`."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, cast

from adjudge.core.errors import InputError
from adjudge.core.identity import build_identity_function
from adjudge.core.policy import Policy, validate_probability
from adjudge.runtime.engine import CacheSetting, Engine, validate_policy
from adjudge.runtime.scheduling import Steps, run_async, run_blocking
from adjudge.runtime.task import declare_rule_names
from adjudge.templates.embedded_python import TemplateNamespace
from adjudge.templates.interpreter import BlockBackend, DecisionBackend, Interpreter
from adjudge.templates.scope import Binding, Scope
from adjudge.templates.syntax import Block, Program, read_docstring_lines, walk_statements

_GENERATIVE_MODEL_NAME_PATTERN = re.compile(r"test$|(gateway/)?[\w-]+:")


@dataclass(kw_only=True, eq=False)
class TemplateSettings:
    """The validated keywords of `query` and `InteractiveSession`, which document them."""

    model: Any = None
    adapter: Literal["pydantic"] | None = None
    threshold: float | None = None
    on_uncertain: Literal["raise", "most_likely"] | None = None
    policy: Policy | None = None
    cache: CacheSetting = None
    identified_by: str | None = None
    owner: str | None = None

    def __post_init__(self) -> None:
        if self.adapter not in (None, "pydantic"):
            raise InputError(f'adapter must be "pydantic" or None; got {self.adapter!r}.')
        if self.on_uncertain not in (None, "raise", "most_likely"):
            raise InputError(f'on_uncertain must be "raise" or "most_likely"; got {self.on_uncertain!r}.')
        if self.threshold is not None:
            validate_probability("threshold", self.threshold)
        validate_policy(self.policy)
        self._is_generative = _is_generative_model(self.model)
        getters = _build_path_getter("identified_by", self.identified_by), _build_path_getter("owner", self.owner)
        self._get_identity = build_identity_function(*getters) if any(getters) else None

    def validate_program(self, program: Program) -> None:
        """Raise `TemplateError` for a block that conflicts with these settings, without running any Python."""
        for block in (statement for statement in walk_statements(program.statements) if isinstance(statement, Block)):
            declare_rule_names([output.name for output in block.outputs] or ["claim"])
            if self._is_generative and self.threshold is not None:
                raise block.location.build_error(
                    f"threshold={self.threshold!r} does not apply: a generative model has no probabilities."
                )
            if not self._is_generative and not block.substitutions:
                raise block.location.build_error("The text has no input to judge. Reference one, such as <ticket>.")

    def create_backend(self, engine: Engine, *, is_async: bool = False) -> BlockBackend:
        if not self._is_generative:
            variant, policy = engine.create_variant(self.model, self.cache), self.policy or engine.policy
            return DecisionBackend(variant, policy, self._get_identity, self.threshold, self.on_uncertain)
        try:
            from adjudge.templates.generative import GenerativeBackend
        except ImportError as error:
            raise InputError(
                "A generative model requires adjudge's pydantic-ai extra. In a clone, run: pip install '.[pydantic-ai]'"
            ) from error
        return GenerativeBackend(self.model, is_async=is_async)


def _is_generative_model(model: object) -> bool:
    if isinstance(model, str):
        return _GENERATIVE_MODEL_NAME_PATTERN.match(model) is not None
    return any(base_class.__module__.startswith("pydantic_ai.") for base_class in type(model).__mro__)


def _build_path_getter(keyword: str, path: str | None) -> Callable[[Scope], object] | None:
    if path is None:
        return None
    if not isinstance(path, str) or not all(part.isidentifier() for part in path.split(".")):
        raise InputError(f'{keyword}= must be a binding name or a field path, such as "ticket.id"; got {path!r}.')
    name, *fields = path.split(".")

    def get_value(scope: Scope) -> object:
        try:
            value = scope[name].value
            for field in fields:
                value = value[field] if isinstance(value, Mapping) else getattr(value, field)
        except NameError, KeyError, AttributeError:
            raise InputError(f"{keyword}={path!r} matches no binding or field.") from None
        return value

    return get_value


def wrap_query_function[F: Callable[..., Any]](
    function: F, settings: TemplateSettings, get_engine: Callable[[], Engine]
) -> F:
    """Parse the docstring of `function`, and return a function with the same signature that runs it.

    Args:
        function: A function, coroutine function, `staticmethod` or `classmethod`.
        settings: The keywords of `query`.
        get_engine: Called on every call, so that `configure` takes effect after decoration.

    Returns:
        The wrapper, of the same kind as `function`.

    Raises:
        TypeError: `function` is not a function or method.
        TemplateError: The docstring is not a valid template.
    """
    from adjudge.templates.parser import parse_template

    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(wrap_query_function(function.__func__, settings, get_engine)))
    if not inspect.isroutine(function):
        raise TypeError(f"query requires a function or method; got {type(function).__name__}. Pass options by keyword.")
    program = parse_template(read_docstring_lines(function))
    settings.validate_program(program)
    signature, is_async = inspect.signature(function), inspect.iscoroutinefunction(function)
    module_globals = getattr(inspect.unwrap(function), "__globals__", {})
    # With `lru_cache` in its closure, the wrapper could not be serialised by cloudpickle, which Ray uses.
    cached_backend: tuple[Engine, BlockBackend] | None = None
    has_run = False

    def run_template(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps[Any]:
        nonlocal cached_backend, has_run
        bound_arguments = signature.bind(*args, **kwargs)
        if len(bound_arguments.arguments) < len(signature.parameters):
            bound_arguments.apply_defaults()
        scope = Scope({name: Binding(value) for name, value in bound_arguments.arguments.items()})
        # Another thread can replace `cached_backend`, so it is read once.
        engine, cache_entry = get_engine(), cached_backend
        if cache_entry is None or cache_entry[0] is not engine:
            cache_entry = cached_backend = engine, settings.create_backend(engine, is_async=is_async)
        interpreter = Interpreter(cache_entry[1], TemplateNamespace(module_globals, {}))
        result = yield from interpreter.run_program(program, scope, should_validate=not has_run)
        has_run = True
        return result

    @wraps(function)
    async def call_template_async(*args: Any, **kwargs: Any) -> Any:
        return await run_async(run_template(args, kwargs))

    @wraps(function)
    def call_template_sync(*args: Any, **kwargs: Any) -> Any:
        return run_blocking(run_template(args, kwargs))

    return cast(F, call_template_async if is_async else call_template_sync)
