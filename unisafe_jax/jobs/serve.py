"""Serve a run over HTTP, with OpenAI's moderation protocol and a web page for trying it."""

import logging
import os
from typing import Any

from encode.options import Hardware
from unisafe_jax.errors import UserError
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.jobs.options import ScorerLoader, ScorerOptions
from unisafe_jax.runs.policy import Policy
from unisafe_jax.serving.http.options import API_KEY_VARIABLE, ServiceOptions, is_loopback

log = logging.getLogger(__name__)
SETTINGS = (ScorerOptions, ServiceOptions, Policy, Hardware)


@document_flags(SETTINGS)
def serve(run: PathArgument = None, **flags: Any) -> None:
    """Serves `run` over HTTP, and blocks until the process is interrupted."""
    from unisafe_jax.serving.http.server import bind_socket, get_base_url, serve_app

    resolved_flags = ResolvedFlags(SETTINGS, flags, run=run)
    options = resolved_flags[ServiceOptions]
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not api_key and not is_loopback(options.host):
        raise UserError(
            f"--host={options.host} accepts connections from other machines, which requires an "
            f"API key. Set the environment variable {API_KEY_VARIABLE}."
        )
    with bind_socket(options.host, options.port) as listener:
        # Imported only now, since `bind_socket` checks that the serve extra is installed.
        from unisafe_jax.serving.http.app import create_app

        load_scorer = ScorerLoader(resolved_flags)
        scorer = load_scorer()
        scorer.warm_up()
        # The form parser's warnings can quote the content of a request.
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
        app = create_app(scorer, options, api_key)
        log.warning("Serving %s on %s", scorer.model, get_base_url(listener))
        serve_app(listener, app)
