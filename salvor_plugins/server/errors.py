"""Every failure leaves in one envelope: `{"error": {"code", "message", "details"?}}`."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from salvor_core import (
    AnswerRejected,
    ForkError,
    InvalidGraph,
    InvalidValue,
    Json,
    SalvorError,
    SchemaViolation,
    Violation,
)
from salvor_core.specs import StoreUnavailable
from salvor_core.toolkit import present, printable

from .wire import Refused, explain, own_path, reply

_STATUSES = {
    **dict.fromkeys(("bad_request", "bad_config", "limit_exceeded"), 400),
    **dict.fromkeys(("unknown_run", "unknown_agent", "unknown_flow", "unknown_tool"), 404),
    **dict.fromkeys(("run_exists", "wrong_state", "run_busy", "divergence", "plugin_clash"), 409),
    "run_deleted": 409,
}

logger = logging.getLogger("salvor")


def error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).name.lower()
        return _envelope(error.status_code, code, str(error.detail), headers=error.headers)
    if isinstance(error, Refused):
        challenge = {"WWW-Authenticate": "Bearer"} if error.code == "unauthorized" else None
        return _envelope(error.status, error.code, str(error), error.details, challenge)
    if isinstance(error, RequestValidationError):
        return _envelope(400, "bad_request", explain(error.errors()))
    if not isinstance(error, SalvorError):  # Its text was not written for callers to see.
        return _envelope(500, "internal", "The server failed. Its log has the cause.")
    if isinstance(error, StoreUnavailable):
        logger.warning("A request failed: %s", printable(str(error)))
        return _envelope(503, "unavailable", str(error))
    usual = 409 if isinstance(error, ForkError) else 400 if isinstance(error, InvalidValue) else 500
    status = _STATUSES.get(error.code, usual)
    if status == 500:
        logger.error("A request failed: %s", printable(str(error)))
    # The published client knows three codes for a 400.
    is_general = status == 400 and error.code not in ("invalid_graph", "approval_schema_violation")
    code = "bad_request" if is_general else error.code
    return _envelope(status, code, str(error), _details(error))


async def handle(request: Request, error: Exception) -> Response:
    response = error_response(error)
    if response.status_code == 405:  # The router names the methods of only one route.
        methods = set(response.headers.get("Allow", "GET").split(", "))
        for template, operations in request.app.openapi()["paths"].items():
            if compile_path(template)[0].match(own_path(request)):
                methods.update(map(str.upper, operations))
                break
        response.headers["Allow"] = ", ".join(sorted(methods))
    return response


def _details(error: SalvorError) -> Json:
    if isinstance(error, InvalidGraph):
        return {"errors": error.errors}
    if isinstance(error, AnswerRejected):
        return present(node=error.node, violations=_violations(error.violations))
    if isinstance(error, SchemaViolation):
        return {"violations": _violations(error.violations)}
    if isinstance(error, ForkError):
        writes, runs = [w.to_dict() for w in error.writes], [r.to_dict() for r in error.runs]
        if error.code == "origin_needs_reconciliation":
            return {"intent": {"kind": "tool", "effect": "write", **writes[0]}}
        return present(writes=writes or None, runs=runs or None) or None
    return None


def _violations(violations: list[Violation]) -> Json:
    return [violation._asdict() for violation in violations]


def _envelope(
    status: int,
    code: str,
    message: str,
    details: Json = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    response = reply({"error": present(code=code, message=message, details=details)}, status)
    response.headers.update(headers or {})
    return response
