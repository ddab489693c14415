"""`LearnedModel`, which routes each question to its head or to the base model. numpy is imported only to answer."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from adjudge.core.errors import ModelError
from adjudge.core.questions import ChoiceQuestion, Question, Usage
from adjudge.core.serialization import State
from adjudge.models.base import BaseModel, Device, Estimate, Reply, Request, merge_embedded_replies
from adjudge.models.learned.storage import StoredHead, get_question_identity, read_contents
from adjudge.models.local import LocalModel
from adjudge.models.local.artifacts import compute_short_digest
from adjudge.models.local.hypotheses import cache_by_question

if TYPE_CHECKING:
    from adjudge.models.learned.head import ClassifierHead

EDITION = 2
"""Increment when a change to this package can change an answer. That invalidates users' caches and certificates."""

_get_cached_identity = cache_by_question(get_question_identity)


class LearnedModel(BaseModel):
    """The model in a directory that `learn` wrote. `base_model` answers the questions that have no head."""

    provider = "local"
    batch_size = LocalModel.batch_size

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.name = os.fspath(directory)
        self._contents = read_contents(Path(directory).expanduser())
        self._set_base_model(LocalModel(self._contents.base.source, precision=self._contents.base.precision))

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        subrequests_by_member: dict[BaseModel, list[tuple[int, Request]]] = defaultdict(list)
        for index, request in enumerate(requests):
            for member, subrequest in self._split_request(request):
                subrequests_by_member[member].append((index, subrequest))
        replies: list[list[Reply | ModelError]] = [[] for _ in requests]
        for member, indexed_subrequests in subrequests_by_member.items():
            indexes, subrequests = zip(*indexed_subrequests, strict=True)
            for index, reply in zip(indexes, member.answer(subrequests), strict=True):
                replies[index].append(reply)
        return list(map(self._merge_replies, replies))

    def version(self) -> str:
        """Return the combined version of all members. A reply from a single member has that member's version."""
        base_version = self.base_model.version()
        head_versions = sorted(member.version() for member in self._head_models.values())
        return f"learned-{compute_short_digest(base_version, *head_versions)}" if head_versions else base_version

    def select_member(self, question: Question) -> BaseModel:
        return self._head_models.get(_get_cached_identity(question), self.base_model)

    def has_learned_from(self, state: State) -> bool:
        from adjudge.models.learned.head import compute_state_digest

        return compute_state_digest(state) in self._training_digests

    def estimate(self, request: Request) -> Estimate:
        return self.base_model.estimate(request)

    def to_device(self, device: Device) -> LearnedModel:
        model = copy.copy(self)
        model._set_base_model(self.base_model.to_device(device))
        return model

    def download(self) -> Path:
        """Download and install the base model, and return the directory that contains it."""
        return self.base_model.download()

    def warm(self) -> None:
        self.base_model.warm()

    def close(self) -> None:
        self.base_model.close()

    def _set_base_model(self, base_model: LocalModel) -> None:
        self.base_model = base_model
        self._head_models = {key: _HeadModel(head, base_model) for key, head in self._contents.heads.items()}

    @cached_property
    def _training_digests(self) -> set[bytes]:
        return {digest.tobytes() for member in self._head_models.values() for digest in member.head.digests}

    def _split_request(self, request: Request) -> Iterator[tuple[BaseModel, Request]]:
        """Yield one request per question that has a head, then one for all of the base model's questions."""
        base_questions = dict(request.questions)
        for key, question in request.questions.items():
            if (member := self.select_member(question)) is not self.base_model:
                yield member, replace(request, questions={key: base_questions.pop(key)})
        if base_questions:
            yield self.base_model, replace(request, questions=base_questions)

    def _merge_replies(self, results: Sequence[Reply | ModelError]) -> Reply | ModelError:
        reply = merge_embedded_replies(results)
        return reply if isinstance(reply, ModelError) or reply.model else replace(reply, model=self.version())


class _HeadModel(BaseModel):
    """One head, versioned separately so that learning another rule invalidates no cached answer or certificate."""

    provider = "local"

    def __init__(self, stored_head: StoredHead, base_model: LocalModel) -> None:
        self._stored_head, self._base_model = stored_head, base_model
        self.name = f"learned-{stored_head.digest[:12]}"

    @cached_property
    def head(self) -> ClassifierHead:
        from adjudge.models.learned.head import ClassifierHead

        return ClassifierHead.from_bytes(self._stored_head.data)

    def answer(self, requests: Sequence[Request], /) -> Sequence[Reply | ModelError]:
        """Answer requests that each contain only this head's question."""
        from adjudge.models.local.filters import DENIAL_FILTER
        from adjudge.models.local.guards import answer_plans, plan_request

        if not isinstance(self._stored_head.question, ChoiceQuestion):
            return self._answer_subrequests(requests)
        # The embedding of a text that declines an option is similar to that of a text that requests it.
        plans = [plan_request(request, (), (DENIAL_FILTER,)) for request in requests]
        return answer_plans(plans, self._answer_subrequests)

    def version(self) -> str:
        return self._version

    @cached_property
    def _version(self) -> str:
        return f"{self.name}-{compute_short_digest(self._base_model.version(), EDITION)}"

    def _answer_subrequests(self, requests: Sequence[Request]) -> list[Reply | ModelError]:
        if not self.head.needs_base_model:
            return self._predict_replies(requests, [])
        results = list(self._base_model.answer(requests))
        if base_replies := {index: reply for index, reply in enumerate(results) if isinstance(reply, Reply)}:
            replies = self._predict_replies([requests[index] for index in base_replies], list(base_replies.values()))
            for index, reply in zip(base_replies, replies, strict=True):
                results[index] = reply
        return results

    def _predict_replies(self, requests: Sequence[Request], base_replies: Sequence[Reply]) -> list[Reply | ModelError]:
        """Apply the head. `base_replies` has one reply per request, or is empty if the head does not use them."""
        from adjudge.models.learned.head import embed_states
        from adjudge.models.learned.prediction import predict_answers

        def is_needed(_index: int) -> bool:
            return not all(request.cancellation.is_cancelled for request in requests)

        embed_batch = partial(embed_states, self._base_model.load_embedder(), is_needed=is_needed)
        base_answers = [answer for reply in base_replies for answer in reply.answers.values()]
        try:
            embeddings = embed_batch([request.state for request in requests])
            answers = predict_answers(self.head, requests, embeddings, base_answers, embed_batch)
        except ModelError as error:
            return [error] * len(requests)
        replies: list[Reply | ModelError] = []
        for index, (request, answer) in enumerate(zip(requests, answers, strict=True)):
            base_token_count = base_replies[index].usage.input_tokens if base_replies else 0
            usage = Usage(int(embeddings.token_counts[index]) + base_token_count)
            answer_by_key = dict.fromkeys(request.questions, replace(answer, answered_by=self.name))
            replies.append(Reply(self.version(), answer_by_key, usage, cost=0.0))
        return replies
