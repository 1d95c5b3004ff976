"""The labelling page's routes. Images are inlined in responses, so no route takes a file path."""

import json
from pathlib import Path
from typing import Literal

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from unisafe_jax.errors import UserError
from unisafe_jax.labelling.annotation_queue import AnnotationQueue
from unisafe_jax.labelling.annotation_writer import WriteConflictError
from unisafe_jax.serving.http.app import CONTENT_SECURITY_POLICY, NO_TELEMETRY
from unisafe_jax.serving.http.middleware import RequestGuardMiddleware

_PAGE_PATH = Path(__file__).with_name("page.html")
_LABEL_BY_ACTION = {"yes": 1, "no": 0, "skip": None}
_CONFLICT_MESSAGE = (
    "That post was labelled elsewhere in the meantime, so this answer was not saved."
)


class ActionRequest(BaseModel):
    """The body of POST /actions. `row` identifies the post that the tab shows."""

    session_id: str = Field(max_length=100)
    action: Literal["show", "yes", "no", "skip", "undo", "close"]
    row: int = -1


def create_app(queue: AnnotationQueue) -> FastAPI:
    """Creates the application, which accepts only requests from its own page on loopback."""
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)  # type: ignore[arg-type]
    app.add_middleware(RequestGuardMiddleware, api_key="", max_bytes=1000)

    @app.get("/")
    def get_page() -> HTMLResponse:
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        return HTMLResponse(_PAGE_PATH.read_bytes(), headers=headers)

    @app.post("/actions")
    def handle_action(request: ActionRequest) -> Response:
        if request.action == "close":
            queue.close_session(request.session_id)
            return Response(status_code=204)
        error_message = None
        try:
            if request.action == "undo":
                queue.undo_label(request.session_id)
            elif request.action in _LABEL_BY_ACTION:
                label = _LABEL_BY_ACTION[request.action]
                queue.submit_label(request.session_id, request.row, label)
        except WriteConflictError:
            error_message = _CONFLICT_MESSAGE
        except (UserError, OSError) as error:
            error_message = f"Not saved: {error}"
        # Unlike FastAPI's encoder, json.dumps accepts a caption with a lone surrogate.
        body = json.dumps(queue.get_page_state(request.session_id) | {"error": error_message})
        return Response(body, headers={"Cache-Control": "no-store"}, media_type="application/json")

    return app
