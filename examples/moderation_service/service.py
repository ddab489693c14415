"""Moderate comments: publish, reject, or hold for a person. Each decision is recorded, and can be erased."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, StringConstraints

from adjudge import AdjudgeError, InputError, Judge, Ledger, NotInLedger, means

insult = means("The writer insults someone.").named("insult")
advert = means("This is an advertisement.").named("advert")
breaks_the_rules = (insult | advert).named("breaks_the_rules")

ledger = Ledger(os.environ.get("MODERATION_LEDGER", "moderation.db"))
judge = Judge(ledger=ledger)

Name = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]


class Comment(BaseModel):
    id: Name
    author: Name
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=5000)]


class ModerationResult(BaseModel):
    action: Literal["publish", "reject", "hold"]
    decision_id: str


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    with ledger, judge:
        judge.warm()
        yield


def require_key(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
    key = os.environ.get("MODERATION_KEY")
    if not key or not secrets.compare_digest(credentials.credentials.encode(), key.encode()):
        raise HTTPException(401, "Send MODERATION_KEY as a bearer token.")


app = FastAPI(title="Moderation", lifespan=lifespan, dependencies=[Depends(require_key)])


@app.post("/comments")
async def moderate_comment(comment: Comment) -> ModerationResult:
    decision = await (
        judge.given(comment)
        .seen_as(lambda comment: comment.text)
        .identified_by(lambda comment: comment.id, owner=lambda comment: comment.author)
        .when(breaks_the_rules)
        .do(lambda _: "reject")
        .otherwise(lambda _: "publish")
        .when_uncertain(lambda _: "hold")
    )
    return ModerationResult(action=decision.result, decision_id=decision.judgment.decision_id)


# The ledger's methods block, so these two are plain functions, which FastAPI runs on its threads.
@app.get("/comments/{comment_id}/why", response_class=PlainTextResponse)
def explain_decision(comment_id: Name) -> str:
    return str(ledger.why(subject=comment_id))


@app.delete("/authors/{author}")
def erase_author(author: Name) -> dict[str, int]:
    return {"erased": ledger.erase(owner=author).erased}


@app.exception_handler(NotInLedger)
def handle_not_found(_: Request, __: NotInLedger) -> JSONResponse:
    return JSONResponse({"detail": "No decision matches."}, 404)


@app.exception_handler(InputError)
def handle_invalid_input(_: Request, error: InputError) -> JSONResponse:
    """Return 422, because a retry would fail too."""
    return JSONResponse({"detail": f"{type(error).__name__}. The comment cannot be judged."}, 422)


@app.exception_handler(AdjudgeError)
def handle_outage(_: Request, error: AdjudgeError) -> JSONResponse:
    """Return 503. A failure is not a verdict, so the comment is neither published nor rejected."""
    return JSONResponse({"detail": f"{type(error).__name__}. Try again."}, 503)
