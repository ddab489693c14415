"""The interface between adjudge and its models, with request splitting and token estimates."""

import json
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, runtime_checkable

from frozendict import frozendict

from adjudge.core.errors import ModelError
from adjudge.core.questions import Answer, Question, Usage
from adjudge.core.serialization import State

Device = Literal["cpu", "cuda"]

REQUEST_OVERHEAD_TOKENS = 261
_QUESTION_OVERHEAD_TOKENS = 10
_CRITERION_OVERHEAD_TOKENS = 8

_ENGLISH_CHARACTERS_PER_TOKEN = 4.9
# Third parties measured English, Russian, Arabic, Korean, Chinese and Japanese on hosted Jev.
# Other alphabets use the ratio of an adjacent Unicode block, and all other scripts one token per character.
_CHARACTERS_PER_TOKEN_BY_SCRIPT = (
    (re.compile("[\x80-\u058f\u1e00-\u1fff]+"), 1.8),
    (re.compile("[\u0590-\u08ff]+"), 1.5),
    (re.compile("[\uac00-\ud7af]+"), 1.4),
)
_DIGITS = b"0123456789"
_DIGITS_PER_TOKEN = 2.0


class CancellationToken:
    """A thread-safe signal that the caller has abandoned its requests. All requests of a run share one token."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._lock = threading.Lock()
        self._listeners: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            for listener in self._listeners:
                listener()

    @contextmanager
    def register_listener(self, listener: Callable[[], object]) -> Iterator[None]:
        """Call `listener`, which must not block, if the token is cancelled before or during the block."""
        with self._lock:
            self._listeners.append(listener)
            if self.is_cancelled:
                listener()
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)

    def wait_for_cancellation(self, timeout_seconds: float) -> bool:
        """Block for `timeout_seconds` or until cancellation, and return whether the token was cancelled."""
        cancel_event = threading.Event()
        with self.register_listener(cancel_event.set):
            return cancel_event.wait(timeout_seconds)


@dataclass(frozen=True, slots=True)
class Request:
    """The questions about one state that a model receives.

    Attributes:
        state: The model's input: a string, or an immutable JSON value.
        questions: The questions by id. Each has a `type` ("noul" for yes or no, "choice" or "score"),
            `instructions` and `criteria`.
        cancellation: A token whose `is_cancelled` becomes true when the caller stops waiting. A slow model may
            check it and stop early.
    """

    state: State
    questions: Mapping[str, Question]
    cancellation: CancellationToken = field(default_factory=CancellationToken, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's response to one `Request`. adjudge validates it, and an invalid reply fails its subject.

    Attributes:
        model: The version that answered, or `None` if it is unknown. The evidence and the cache record it.
        answers: A `NoulAnswer`, `ChoiceAnswer` or `ScoreAnswer` for each question id that is not in `refused`.
        usage: The token counts of the request.
        cost: The cost in dollars, or `None` if the price is unknown.
        request_id: The provider's id of the request, if it has one.
        refused: The ids of the questions that the model refused. Only the rules that depend on them fail.
    """

    model: str | None
    answers: Mapping[str, Answer]
    usage: Usage = field(default_factory=Usage)
    cost: float | None = None
    request_id: str | None = None
    refused: tuple[str, ...] = ()


@runtime_checkable
class Model(Protocol):
    """The minimal model interface: any object with an `answer` method.

    adjudge calls it on a worker thread, and from several only if `concurrency` is set. Subclass `BaseModel` to
    also declare a version, a price or a batch size.
    """

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        """Answer a batch of requests. Raising an exception fails all of them.

        Args:
            requests: The requests of one batch.

        Returns:
            A reply or an error for each request, in the same order.
        """


@dataclass(frozen=True, slots=True)
class Estimate:
    """The predicted size and price of a request.

    Attributes:
        tokens: The input tokens.
        cost: The cost in dollars, or `None` if the price is unknown.
        fits: Whether the request is within the model's input limit. If not, its questions are split.
    """

    tokens: int
    cost: float | None
    fits: bool = True


class BaseModel:
    """A `Model` that also declares how its requests are cached, batched, priced and scheduled.

    A subclass must override `answer`; the other methods have defaults. Its constructor, its attributes and
    `estimate` must load nothing, send nothing and require no API key, because `.plan()` uses them.

    Attributes:
        provider: The provider's name, such as "local" or "typesafe". The evidence records it.
        name: The model name that the user requested, which may be an alias.
        endpoint: Separates the cached answers of servers whose versions share a name. It must contain no API key.
        batch_size: The maximum number of requests in one call of `answer`.
    """

    provider: str = "custom"
    name: str = "model"
    endpoint: str = ""
    batch_size: int = 1

    @property
    def full_name(self) -> str:
        """The name in the form `provider/name`."""
        return f"{self.provider}/{self.name}"

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        """Answer a batch of requests, on a worker thread. Raising an exception fails all of them.

        Args:
            requests: At most `batch_size` requests.

        Returns:
            A reply or an error for each request, in the same order. `RequestTooLarge` makes adjudge split that
            request's questions and retry, and `ModelUnavailable` stops the run.
        """
        raise NotImplementedError

    def version(self) -> str | None:
        """Identify the model's weights and settings. The call may be slow.

        Cached answers are reused only for the same version, so it must change whenever an answer could.

        Returns:
            The `model` of every reply, or `None` (the default) if only a reply identifies it, as for an alias.
        """
        return None

    def estimate(self, request: Request) -> Estimate:
        """Predict the size and price of a request, for `.plan()`, `max_cost` and request splitting.

        Args:
            request: A request that has not been sent.

        Returns:
            The predicted `tokens` and `cost`, and whether the request `fits` the input limit. By default the
            tokens are estimated from the text's length, and the cost is `None`, which means unknown.
        """
        return Estimate(tokens=estimate_tokens(request.state, request.questions.values()), cost=None)

    def get_capacity(self) -> int:
        """Report the current concurrency limit. adjudge reads it before each call of `answer`.

        Returns:
            The maximum number of concurrent calls of `answer`. The default is 1.
        """
        return 1

    def to_device(self, device: Device) -> BaseModel | None:
        """Select the device on which the model runs.

        Args:
            device: "cpu" or "cuda".

        Returns:
            An equivalent model on `device`, or `None` (the default) if the model does not run on this machine.
        """
        return None

    def select_member(self, question: Question) -> BaseModel:
        """Route a question within a composite model. Each request contains the questions of one member only.

        Args:
            question: The question to route.

        Returns:
            The member that answers `question`. The default is the model itself.
        """
        return self

    def has_learned_from(self, state: State) -> bool:
        """Check whether a state is in the user's training data, which would bias a grade or a certificate.

        Args:
            state: The model input of a labelled subject.

        Returns:
            Whether the model was fitted to `state`. The default is false.
        """
        return False

    def warm(self) -> None:
        """Load weights or open connections now, instead of in the first call of `answer`."""

    def close(self) -> None:
        """Release connections and memory. A later call of `answer` must acquire them again."""


def split_request(model: BaseModel, request: Request) -> list[Request]:
    """Split `request` by the model's members, and then until each part fits the input limit."""
    if len(request.questions) == 1:
        return [request]
    questions_by_member: dict[int, dict[str, Question]] = {}
    for question_id, question in request.questions.items():
        questions_by_member.setdefault(id(model.select_member(question)), {})[question_id] = question
    if len(questions_by_member) > 1:
        parts = [replace(request, questions=frozendict(questions)) for questions in questions_by_member.values()]
    elif model.estimate(request).fits:
        return [request]
    else:
        parts = bisect_request(request)
    return [subrequest for part in parts for subrequest in split_request(model, part)]


def merge_embedded_replies(results: Sequence[Reply | ModelError]) -> Reply | ModelError:
    """Return the first error, or one reply with all answers and tokens. Its `model` is `None` if they differ."""
    replies = [result for result in results if isinstance(result, Reply)]
    if len(replies) < len(results):
        return next(result for result in results if isinstance(result, ModelError))
    versions = {reply.model for reply in replies}
    answers = {key: answer for reply in replies for key, answer in reply.answers.items()}
    usage = Usage(sum(reply.usage.input_tokens for reply in replies))
    return Reply(versions.pop() if len(versions) == 1 else None, answers, usage, cost=0.0)


def bisect_request(request: Request) -> list[Request]:
    """Return two requests, each with half of the questions of `request`."""
    items, split_index = list(request.questions.items()), len(request.questions) // 2
    return [replace(request, questions=frozendict(half)) for half in (items[:split_index], items[split_index:])]


def estimate_tokens(state: State, questions: Iterable[Question]) -> int:
    """Estimate the billed input tokens of a request, without a tokenizer."""
    return REQUEST_OVERHEAD_TOKENS + estimate_state_tokens(state) + sum(map(estimate_question_tokens, questions))


def estimate_state_tokens(state: State) -> int:
    return estimate_text_tokens(state if isinstance(state, str) else json.dumps(state, ensure_ascii=False))


def estimate_question_tokens(question: Question) -> int:
    criteria = question.criteria or ()
    texts = [question.instructions, *criteria]
    if not isinstance(criteria, tuple):
        texts += filter(None, criteria.values())
    overhead_tokens = _QUESTION_OVERHEAD_TOKENS + _CRITERION_OVERHEAD_TOKENS * len(criteria)
    return overhead_tokens + estimate_text_tokens(" ".join(texts))


def estimate_text_tokens(text: str) -> int:
    ascii_bytes = text.encode("ascii", "ignore")
    # Tokenizers split numbers into short tokens, so digits use more tokens than letters.
    letter_count = len(ascii_bytes.translate(None, _DIGITS))
    token_count = letter_count / _ENGLISH_CHARACTERS_PER_TOKEN + (len(ascii_bytes) - letter_count) / _DIGITS_PER_TOKEN
    non_ascii_count = len(text) - len(ascii_bytes)
    for script_pattern, ratio in _CHARACTERS_PER_TOKEN_BY_SCRIPT:
        if not non_ascii_count:
            break
        character_count = len(text) - len(script_pattern.sub("", text))
        # The measured ratios include the spaces between words, which are counted above as English.
        space_count = min(text.count(" "), character_count // 3)
        token_count += (character_count + space_count) / ratio - space_count / _ENGLISH_CHARACTERS_PER_TOKEN
        non_ascii_count -= character_count
    return math.ceil(token_count + non_ascii_count)
