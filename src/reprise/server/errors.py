"""Errors, in the shape that clients expect."""

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from reprise.errors import InvalidValue

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def to_json(content: Any) -> str:
    # ASCII, so that whatever a client sent can be echoed, and no reader splits a line inside it.
    return json.dumps(content, separators=(",", ":"))


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(InvalidValue)
    async def invalid_value(_: Request, error: InvalidValue) -> Json:
        return Json(error_body(400, str(error), error.field), 400)

    @app.exception_handler(RequestValidationError)
    async def invalid_body(_: Request, error: RequestValidationError) -> Json:
        return Json(error_body(400, *_describe(error)), 400)

    @app.exception_handler(HTTPException)
    async def refusal(_: Request, error: HTTPException) -> Json:
        return Json(error_body(error.status_code, error.detail), error.status_code, error.headers)


def _describe(error: RequestValidationError) -> tuple[str, str | None]:
    """A message and a field. Of a union's alternatives, the one that got furthest speaks."""
    problems = error.errors()
    related = [problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(related, key=lambda problem: len(problem["loc"]))
    if problem["type"] == "json_invalid":
        reason = problem["ctx"]["error"]
        return f"The body is not valid JSON: {reason} at character {problem['loc'][-1]}.", None
    if len(problem["loc"]) == 1:
        return "The body must be a JSON object, sent as Content-Type: application/json.", None
    field, *steps = problem["loc"][1:]
    # Pydantic names a union's alternatives as if they were steps of the path.
    steps = [
        s for s in steps if isinstance(s, int) or (s.isidentifier() and s not in ("str", "int"))
    ]
    path = field + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)
    if problem["type"] == "missing":
        return f"{path} is required. Add it to the request.", field
    return f"{path}: {problem['msg'].removeprefix('Value error, ')}.", field
