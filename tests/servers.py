"""Starts a real server on loopback, in a subprocess."""

import contextlib
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import openai

KEY = "a-test-key"
_STARTUP_TIMEOUT_SECONDS = 180
# By default, client and server both close an idle connection after five seconds. A request sent at
# that moment would fail, so each client closes its connections earlier.
_HTTPX_LIMITS = httpx.Limits(keepalive_expiry=1)
_OPENAI_HEADERS = {"Connection": "close"}


@contextlib.contextmanager
def run_server(run, log, *flags, prelude="", command="serve", **environment):
    """Yields the server's `url`, `log` and `process`, and the clients `http` and `moderate`.

    Args:
        run: The value of --run, or None to omit the flag.
        log: The file that receives the server's output.
        *flags: Further flags.
        prelude: Python code that runs in the subprocess before the command.
        command: The name of the command that starts the server.
        **environment: Further environment variables.
    """
    program = f"{prelude}from launch.main import script; script()"
    arguments = [sys.executable, "-c", program, command, "--port=0", *flags]
    if run:
        arguments.append(f"--run={run}")
    with (
        log.open("w") as log_file,
        subprocess.Popen(
            arguments, stdout=log_file, stderr=log_file, env=os.environ | environment
        ) as process,
    ):
        try:
            url = _wait_for_url(process, log)
            with (
                httpx.Client(
                    base_url=url, timeout=60, trust_env=False, limits=_HTTPX_LIMITS
                ) as http_client,
                openai.OpenAI(
                    base_url=f"{url}/v1",
                    api_key=KEY,
                    max_retries=0,
                    default_headers=_OPENAI_HEADERS,
                ) as openai_client,
            ):
                yield SimpleNamespace(
                    url=url,
                    http=http_client,
                    moderate=openai_client.moderations.create,
                    log=log,
                    process=process,
                )
        finally:
            process.terminate()


def _wait_for_url(process, log):
    """Returns the URL that the server logs when it is ready."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not (match := re.search(r"http://\S+\n", log.read_text())):
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return match[0].strip()
