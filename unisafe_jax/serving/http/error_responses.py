"""The service's error responses, in the schema that OpenAI's clients parse."""

from typing import Any

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: None = None
    code: None = None


class ErrorResponse(BaseModel):
    error: ErrorDetail


# Replaces FastAPI's default error schema in the OpenAPI document.
OPENAPI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "model": ErrorResponse,
        "description": "The request is malformed, unauthorized or too large, or the queue is full.",
    },
    "5XX": {"model": ErrorResponse, "description": "Scoring failed, or the service is stopping."},
}


def create_error_response(status: int, message: str) -> JSONResponse:
    """Returns a response with the error type and the headers that belong to an HTTP `status`."""
    default_type = "invalid_request_error" if status < 500 else "server_error"
    detail = ErrorDetail(message=message, type=_ERROR_TYPES.get(status, default_type))
    return JSONResponse(ErrorResponse(error=detail).model_dump(), status, _HEADERS.get(status))


def create_queue_full_error() -> HTTPException:
    return HTTPException(429, "The queue is full. Retry the request in a second.")
