"""Binds a port, and serves an ASGI application on it until the process is interrupted."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from unisafe_jax.errors import UserError, require_extra

# How long open requests can take after SIGTERM. Supervisors commonly send SIGKILL after 10 seconds.
_SHUTDOWN_TIMEOUT_SECONDS = 5


def bind_socket(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Call it before loading models, so that errors appear early.

    Raises:
        UserError: If the serve extra is not installed, or the address cannot be bound.
    """
    require_extra(
        "serve", "fastapi", "fastapi_offline", "prometheus_client", "python_multipart", "uvicorn"
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or "
            "--host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_base_url(listener: socket.socket) -> str:
    """Returns the base URL of a bound socket, with the port that the system assigned to it."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_app(listener: socket.socket, app: Any) -> None:
    """Serves the ASGI application `app` on `listener`, and blocks until it is interrupted."""
    import uvicorn

    config = uvicorn.Config(
        app,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        access_log=False,  # An access log can quote the content of a request.
        log_level="error",
    )
    server = uvicorn.Server(config)
    if not _is_event_loop_running():
        server.run([listener])  # On this thread, since only the main thread receives signals.
        return
    # A notebook already runs an event loop on this thread, and uvicorn cannot start a second.
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(server.run, [listener]).result()
        finally:
            server.should_exit = True


def _is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
