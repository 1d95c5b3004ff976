"""The HTTP routes. Their docstrings are the descriptions in the OpenAPI document."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, File, Form, HTTPException, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as StarletteHTTPException

from unisafe_jax import __version__
from unisafe_jax.errors import format_list
from unisafe_jax.posts.item import Item
from unisafe_jax.serving.http.error_responses import OPENAPI_ERROR_RESPONSES, create_error_response
from unisafe_jax.serving.http.forms import StrictFormRoute
from unisafe_jax.serving.http.metrics import MetricsMiddleware, ServiceMetrics
from unisafe_jax.serving.http.middleware import RequestGuardMiddleware
from unisafe_jax.serving.http.moderations import (
    ModerationRequest,
    build_moderation_response,
    decode_data_url,
)
from unisafe_jax.serving.http.options import ServiceOptions
from unisafe_jax.serving.http.service import ScoringService
from unisafe_jax.serving.results import Score
from unisafe_jax.serving.scorer import Scorer

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'; frame-ancestors 'none'"
)
NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
_PAGE_PATH = Path(__file__).with_name("page.html")
_SINGLE_VALUE_FIELDS = ("text", "id", "explain", "ocr")
_FILE_LIST_SCHEMA: dict[str, Any] = {"items": {"type": "string", "format": "binary"}}
# This only declares the API key in the OpenAPI document. RequestGuardMiddleware checks it.
_BEARER_AUTH = [Depends(HTTPBearer(auto_error=False))]


def create_app(scorer: Scorer, options: ServiceOptions, api_key: str = "") -> FastAPI:
    """Creates the service's ASGI application.

    Args:
        scorer: The scorer, already warmed up.
        options: The request limits.
        api_key: The bearer token that clients must send. If empty, only local clients are served.
    """
    metrics = ServiceMetrics(scorer)
    service = ScoringService(scorer, options, metrics)
    model_name = f"unisafe-jax/{scorer.model}"

    app = FastAPIOffline(
        title="UniSafe", version=__version__, redoc_url=None, telemetry=NO_TELEMETRY
    )
    app.router.route_class = StrictFormRoute
    app.add_middleware(RequestGuardMiddleware, api_key=api_key, max_bytes=options.max_request_bytes)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    app.exception_handler(StarletteHTTPException)(_handle_http_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)

    # Each route's `name` determines its operationId, which generated clients depend on.
    @app.post(
        "/v1/moderations",
        name="moderations",
        dependencies=_BEARER_AUTH,
        responses=OPENAPI_ERROR_RESPONSES,
    )
    async def create_moderation(request: Request, body: ModerationRequest) -> dict[str, Any]:
        """Sets `hate`, and each field named like a category of the run. The others are false."""
        # One item more than the limit is enough for the service to reject the request.
        items = body.to_items(max_items=options.max_request_posts + 1)
        scores = await service.score_request(request, items)
        return build_moderation_response(scores, model_name)

    # Without the empty examples, the /docs page would send the word "string" as the caption.
    @app.post(
        "/v1/score", name="score", dependencies=_BEARER_AUTH, responses=OPENAPI_ERROR_RESPONSES
    )
    async def score_post(
        request: Request,
        image: Annotated[
            list[UploadFile | str],
            File(description="Files or data URLs.", json_schema_extra=_FILE_LIST_SCHEMA),
        ] = [],  # noqa: B006
        text: Annotated[str, Form(examples=[""])] = "",
        id: Annotated[str, Form(max_length=1000, examples=[""])] = "",
        explain: Annotated[bool, Form()] = False,
        ocr: Annotated[bool, Form(description="False disables OCR for this post.")] = True,
    ) -> Score:
        """Scores one post, sent as a form, and returns the full result."""
        await _check_form_fields(request)
        item = Item(await _read_images(image), text, id or None, ocr)
        (score,) = await service.score_request(request, [item], explain)
        return score

    @app.get("/health", name="health")
    async def get_health() -> dict[str, Any]:
        """Returns the model's name and the request limits. It responds only after the warm-up."""
        return {
            "status": "ok",
            "model": model_name,
            "needs_key": bool(api_key),
            "limits": service.limits,
        }

    @app.get("/metrics", name="prometheus", dependencies=_BEARER_AUTH, response_class=Response)
    async def get_metrics() -> Response:
        """Returns the metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        return HTMLResponse(_PAGE_PATH.read_bytes(), headers=headers)

    return app


async def _check_form_fields(request: Request) -> None:
    """Rejects unknown or repeated fields and query parameters, whose content would be ignored."""
    form = await request.form()
    names = [name for name, _ in form.multi_items() if name != "image"]
    has_unknown_field = not set(names).issubset(_SINGLE_VALUE_FIELDS)
    has_repeated_field = len(set(names)) < len(names)
    if not form or request.query_params or has_unknown_field or has_repeated_field:
        raise HTTPException(
            400,
            "Send a form, without query parameters. It can have any number of image fields, and "
            f"at most one each of: {format_list(_SINGLE_VALUE_FIELDS)}.",
        )


async def _read_images(fields: list[UploadFile | str]) -> list[bytes]:
    """Skips empty fields, which a browser sends for a file input with no file selected."""
    images = []
    for field in fields:
        if isinstance(field, str):
            if field:
                images.append(decode_data_url(field))
        elif field.filename or field.size:
            images.append(await field.read())
    return images


async def _handle_http_error(request: Request, error: StarletteHTTPException) -> Response:
    return create_error_response(error.status_code, error.detail)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Replaces FastAPI's default response, which would echo the whole input."""
    if request.url.path == "/v1/moderations":
        return create_error_response(
            400,
            "Send JSON (Content-Type: application/json) with only the fields input and, "
            "optionally, model. input must be a string, a list of strings, or a list of text and "
            "image_url parts.",
        )
    first_error = error.errors()[0]
    field_name = first_error["loc"][1]
    return create_error_response(400, f"The field {field_name} is invalid: {first_error['msg']}.")
