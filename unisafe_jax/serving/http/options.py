"""The service's flags and limits. Importing this module imports neither JAX nor FastAPI."""

import ipaddress
from dataclasses import dataclass

from unisafe_jax.posts.limits import MAX_PIXELS
from unisafe_jax.settings import Settings, define_flag

API_KEY_VARIABLE = "UNISAFE_API_KEY"


@dataclass(frozen=True)
class ServiceOptions(Settings):
    """The address and the request limits of the service."""

    host: str = define_flag(
        "127.0.0.1", f"The address to bind. Any other than loopback requires {API_KEY_VARIABLE}."
    )
    port: int = define_flag(8000, "The port to bind. 0 selects a free port.", low=0, high=65535)
    max_request_bytes: int = define_flag(20_000_000, "Maximum size of a request body.", low=1000)
    max_request_posts: int = define_flag(64, "Maximum number of posts in one request.", low=1)
    max_request_pixels: int = define_flag(
        MAX_PIXELS, "Maximum number of pixels in all images and frames of one request.", low=1
    )
    max_queued_posts: int = define_flag(
        256, "Maximum number of posts in the queue. Further requests get status 429.", low=1
    )


def is_loopback(host: str) -> bool:
    """Returns whether `host` is `localhost` or a loopback IP address. It resolves no name."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
