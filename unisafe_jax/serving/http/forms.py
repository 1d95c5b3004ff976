"""Parses forms strictly: Starlette drops a truncated part, and decodes some text as Latin-1."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser

_ASCII_BYTES = bytes(range(128))


class StrictFormRoute(APIRoute):
    """A route whose form is either read completely and as UTF-8, or refused with status 400."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_strict_request(request: Request) -> Response:
            return await handle_request(_StrictFormRequest(request.scope, request.receive))

        return handle_strict_request


class _StrictFormRequest(Request):
    async def _get_form(self, **limits: Any) -> FormData:
        if self._form is None:
            content_type, _ = parse_options_header(self.headers.get("content-type"))
            try:
                if content_type == b"multipart/form-data":
                    self._form = await _StrictMultipartParser(self, **limits).parse()
                elif content_type == b"application/x-www-form-urlencoded":
                    self._form = await FormParser(self.headers, self._escape_body()).parse()
                else:
                    self._form = FormData()
            except MultiPartException as error:
                raise HTTPException(400, error.message) from None
        return self._form

    async def _escape_body(self) -> AsyncGenerator[bytes]:
        """Percent-encodes non-ASCII bytes, which clients such as `curl -d` send unescaped."""
        body = await self.body()
        _validate_utf8(unquote_to_bytes(body))
        yield quote_from_bytes(body, safe=_ASCII_BYTES).encode()


class _StrictMultipartParser(MultiPartParser):
    def __init__(self, request: Request, **limits: Any) -> None:
        super().__init__(request.headers, self._stream_body(request), **limits)
        self._has_ended = False

    async def _stream_body(self, request: Request) -> AsyncGenerator[bytes]:
        # An error raised from the stream makes `parse` close the uploads' temporary files.
        body = await request.body()
        yield body
        if not self._has_ended:
            raise MultiPartException(
                "The multipart form ends before its closing boundary. Send the complete body."
            )
        _, options = parse_options_header(request.headers["content-type"])
        delimiter = b"--" + options[b"boundary"]
        preamble_length = body.find(delimiter)
        epilogue_start = body.find(delimiter + b"--") + len(delimiter) + 2
        # MIME ignores these bytes, but they can hold a misplaced part of the post.
        if body[:preamble_length].strip() or body[epilogue_start:].strip():
            raise MultiPartException(
                "The multipart form has data before its first boundary or after its closing "
                "boundary. Put every part between the two."
            )

    def on_part_end(self) -> None:
        _validate_utf8(self._current_part.data)
        super().on_part_end()

    def on_end(self) -> None:
        self._has_ended = True


def _validate_utf8(data: bytes | bytearray) -> None:
    try:
        data.decode()
    except UnicodeDecodeError:
        raise MultiPartException(
            "A form field is not valid UTF-8. Encode text as UTF-8, and send an image as a file."
        ) from None
