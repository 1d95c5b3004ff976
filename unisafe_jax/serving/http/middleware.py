"""Rejects requests that are unauthorized, too large or too slow, before a route handles them."""

import asyncio
import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unisafe_jax.serving.http.error_responses import create_error_response, create_queue_full_error
from unisafe_jax.serving.http.options import is_loopback

_PROTECTED_PATH_PREFIXES = ("/v1/", "/metrics")
# The bodies of all open requests together may take this multiple of `max_bytes`.
_MAX_BUFFERED_BODIES = 16
# Without a timeout, a stalled upload would keep its part of that memory indefinitely.
_BODY_TIMEOUT_SECONDS = 60


class RequestGuardMiddleware:
    """ASGI middleware that checks the caller, and limits the size and duration of uploads.

    Args:
        app: The application to protect.
        api_key: The bearer token that the API and the metrics require. If it is empty, every path
            requires a same-origin request to a loopback host instead.
        max_bytes: The maximum size of a request body.
    """

    def __init__(self, app: ASGIApp, api_key: str, max_bytes: int) -> None:
        self._app = app
        self._api_key = api_key
        self._max_bytes = max_bytes
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            if not self._api_key:
                _check_local_origin(headers)
            elif scope["path"].startswith(_PROTECTED_PATH_PREFIXES):
                self._check_api_key(headers)
            self._check_body_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            await create_error_response(error.status_code, error.detail)(scope, receive, send)
            return
        await self._handle_with_limits(scope, receive, send)

    async def _handle_with_limits(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Counts the body as it arrives, since a chunked request has no Content-Length."""
        received_bytes = 0
        deadline: float | None = asyncio.get_running_loop().time() + _BODY_TIMEOUT_SECONDS

        async def receive_with_limits() -> Message:
            nonlocal received_bytes, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(
                    408, f"The request body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds."
                ) from None
            if not message.get("more_body"):
                deadline = None  # Later calls only wait for the client to disconnect.
            chunk_bytes = len(message.get("body", b""))
            received_bytes += chunk_bytes
            self._buffered_bytes += chunk_bytes
            self._check_body_size(received_bytes)
            if chunk_bytes and self._buffered_bytes > _MAX_BUFFERED_BODIES * self._max_bytes:
                raise create_queue_full_error()
            return message

        try:
            await self._app(scope, receive_with_limits, send)
        except asyncio.CancelledError:  # The server's shutdown timeout has expired.
            with suppress(RuntimeError):  # Raised if the response has already started.
                await create_error_response(503, "The service is stopping.")(scope, receive, send)
        finally:
            self._buffered_bytes -= received_bytes

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._max_bytes:
            raise HTTPException(413, f"The request is past the limit of {self._max_bytes:,} bytes.")

    def _check_api_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so this encoding restores the client's bytes.
        is_correct_key = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_correct_key:
            reason = "The API key is wrong." if key else "The API key is missing."
            raise HTTPException(401, f"{reason} Send it as: Authorization: Bearer KEY.")


def _check_local_origin(headers: Headers) -> None:
    """Without this check, any web page open on this machine could call a service with no key."""
    host = headers.get("host", "")
    try:
        is_local_host = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local_host = False
    service_origin = f"http://{host}"
    if not is_local_host or headers.get("origin", service_origin) != service_origin:
        raise HTTPException(
            403,
            "This service has no API key, so it accepts only requests whose Host is a loopback "
            "address and whose Origin, if any, is the service itself.",
        )
