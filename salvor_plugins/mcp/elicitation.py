"""A server's questions, as a wait that outlives the process.

From protocol 2026-07-28, a server that needs an answer ends the request with its questions and an
opaque state. The client then sends the request again, with the answers and that state. Between the
two nothing is held open, so the run parks on a `Suspend` and the log keeps the state.

Servers let such state expire, by default in minutes or at a restart. The call then starts over, and
a question that comes back exactly as a person saw it gets the answer that they gave.
"""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

import mcp_types as types
from pydantic import ValidationError

from salvor_core import InvalidValue, Json, Suspend, ToolCall, ToolError, canonical_json
from salvor_core.toolkit import printable, require_schema

from .errors import ErrorAnswer

_REFUSALS = ["decline", "cancel"]
_ABOUT_STATE = re.compile("request.?state", re.IGNORECASE)


class Round(NamedTuple):
    """What one request carries besides the tool's arguments."""

    state: str | None = None
    responses: dict[str, Json] | None = None


class Exchange:
    """The requests that one attempt makes. `round` is the next."""

    def __init__(self, call: ToolCall, asker: str, clean: Callable[[str], str]) -> None:
        self._asker, self._clean = asker, clean
        self._answered: list[Json] = []  # Each question so far, with its response.
        self._to_repeat: list[Json] = []
        self.round = Round()
        self.needs_modern = False
        self._resumed = call.state is not None
        if call.state is not None:
            self._resume(call.state, call.answer)

    def starts_over(self, error: ErrorAnswer) -> bool:
        """Whether the server has only refused the recorded state, so that no tool saw the call."""
        refused = error.rpc_code == types.INVALID_PARAMS and self.round.state is not None
        if not (refused and self._resumed and _ABOUT_STATE.search(f"{error} {error.data}")):
            return False
        self.round, self._resumed, self._to_repeat = Round(), False, list(self._answered)
        return True

    def go_on(self, result: types.InputRequiredResult) -> Suspend | None:
        """The wait for what the server asks, or None if `round` can be sent at once."""
        self._resumed = False
        questions, known = {}, {}
        for key, request in (result.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ErrorAnswer(f"{self._asker} wants `{request.method}`, which Salvor lacks")
            question = _question(request.params)
            earlier = next((e for e in self._to_repeat if e["asked"] == _gist(question)), None)
            if earlier is None:
                questions[key] = question
            else:
                self._to_repeat.remove(earlier)
                known[key] = earlier["response"]
        if questions:
            state = {"request_state": result.request_state, "responses": known}
            return self._wait(questions, state | {"answered": self._answered})
        self.round = Round(result.request_state, known or None)
        return None

    def wait_for_visits(self, error: ErrorAnswer) -> Suspend | None:
        """Protocol 2025-11-25 has one such form: an error that lists pages to visit first."""
        if error.rpc_code != types.URL_ELICITATION_REQUIRED:
            return None
        try:
            pages = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
        except ValidationError:
            return None
        questions = {f"page_{n}": _question(page) for n, page in enumerate(pages, 1)}
        return self._wait(questions, {}) if questions else None

    def _resume(self, state: Json, answer: Json) -> None:
        questions = state["questions"]
        answers = answer if len(questions) > 1 else dict.fromkeys(questions, answer)
        responses = {key: _response(answers[key], questions[key]) for key in questions}
        if "responses" in state:
            new = [{"asked": questions[key], "response": responses[key]} for key in questions]
            self._answered = state["answered"] + new
            self.round = Round(state["request_state"], state["responses"] | responses)
            self.needs_modern = True
        elif any(response["action"] != "accept" for response in responses.values()):
            raise ToolError("the person declined to visit the page that it needs", retry=False)

    def _wait(self, questions: dict[str, Json], state: dict[str, Json]) -> Suspend:
        schemas = {key: _answer_schema(question) for key, question in questions.items()}
        texts = {key: self._wording(question) for key, question in questions.items()}
        if len(questions) == 1:
            [schema], [text] = schemas.values(), texts.values()
        else:
            schema = _closed({"type": "object", "properties": schemas, "required": list(schemas)})
            text = " ".join(f"[{key}] {each}" for key, each in texts.items())
        try:
            require_schema(schema, f"the form that {self._asker} sent")
        except InvalidValue as error:
            raise ErrorAnswer(self._clean(str(error))) from None
        state = state | {"questions": {key: _gist(each) for key, each in questions.items()}}
        return Suspend(f"{self._asker} asks: {printable(text)}", schema, state)

    def _wording(self, question: Json) -> str:
        if "url" in question:  # Nothing is hidden in it, since a person has to open it.
            how = f'Open {question["url"]} and then answer "accept"'
        else:
            how = "Answer with the form's fields" if _has_fields(question) else 'Answer "accept"'
        return f'{self._clean(question["message"])} ({how}, or "decline".)'


def _question(params: types.ElicitRequestParams) -> dict[str, Any]:
    if isinstance(params, types.ElicitRequestURLParams):
        return {"message": params.message, "url": params.url}
    return {"message": params.message, "form": params.requested_schema}


def _gist(question: Json) -> Json:
    """What the log keeps of a question: enough to answer it, and to know it again."""
    digest = sha256(canonical_json(question).encode()).hexdigest()
    return {"digest": digest, "is_form": "form" in question}


def _has_fields(question: Json) -> bool:
    return bool(question.get("form", {}).get("properties"))


def _answer_schema(question: Json) -> Json:
    if not _has_fields(question):
        return {"enum": ["accept", *_REFUSALS]}
    form = {key: value for key, value in question["form"].items() if key not in ("type", "$schema")}
    # Not `anyOf`, which would report a wrong field only as "neither fits".
    return _closed(form) | {"if": {"type": "object"}, "else": {"enum": _REFUSALS}}


def _closed(schema: Json) -> dict[str, Json]:
    """Otherwise `{"approved": false}` would accept a form whose fields are all optional."""
    return {**schema, "additionalProperties": False}


def _response(answer: Json, asked: Json) -> Json:
    if not isinstance(answer, dict):
        empty_form = answer == "accept" and asked["is_form"]
        return {"action": answer, "content": {}} if empty_form else {"action": answer}
    response = {"action": "accept", "content": answer}
    try:
        types.ElicitResult.model_validate(response)
    except ValidationError:
        problem = "a form's fields may hold only text, numbers, booleans and lists of text"
        raise ToolError(f"the answer was not sent: {problem}", retry=False) from None
    return response
