"""The server's settings: the flags of `reprise serve` that the engine does not see."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from reprise.errors import InvalidValue
from reprise.validation import require_integer

_EMPTY_KEY = (
    "api_key is empty, or has white space at an end. Check where it comes from. In YAML, a key "
    "that starts with # needs quotes."
)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to other machines."""
    port: int = 8000
    """The port to listen on. 0 takes any free one."""
    ssl_certfile: str | None = None
    """A certificate, to serve HTTPS."""
    ssl_keyfile: str | None = None
    """The certificate's private key."""
    served_model_name: tuple[str, ...] = ()
    """Names that clients may use for the model. Replies carry the first."""

    api_key: tuple[str, ...] = field(default=(), repr=False)
    """Keys that clients must send, by default VLLM_API_KEY. Each has its own cache."""
    share_cache_across_keys: bool = False
    """Give all keys one cache. Their holders can then probe for each other's prompts."""
    allowed_origins: tuple[str, ...] = ()
    """Web pages that may call the server, such as http://localhost:3000, or * for all."""
    max_num_queued_reqs: int = 1024
    """Most requests of one key that run or wait. More get 503."""
    shutdown_timeout: int = 120
    """Seconds that running requests get to finish after SIGTERM."""
    warm: tuple[str, ...] = ()
    """Files of prefixes to compute before serving, for each key. See `reprise cache warm`."""
    request_log: str | None = None
    """A file to append each request to, prompt and all, for `reprise analyze`."""

    enable_prompt_tokens_details: bool = True
    """Accepted for vLLM's launch lines. Cached tokens are always reported."""
    enable_force_include_usage: bool = False
    """End every stream with its usage, whether or not the client asks."""
    disable_log_stats: bool = False
    """Do not log the recent throughput and hit rate."""

    def __post_init__(self) -> None:
        require_integer("port", self.port, 0, 65535)
        require_integer("max_num_queued_reqs", self.max_num_queued_reqs, 1)
        require_integer("shutdown_timeout", self.shutdown_timeout, 0)
        if not all(key and key == key.strip() for key in self.api_key):
            raise InvalidValue(_EMPTY_KEY, "api_key")


def api_keys(options: Mapping[str, object]) -> tuple[str, ...]:
    """The keys that the options name, or else VLLM_API_KEY.

    A key that is asked for and has no usable value is an error, and never an open server.
    """
    if "api_key" not in options:
        key = os.environ.get("VLLM_API_KEY")
        if key == "":
            raise InvalidValue("VLLM_API_KEY is empty. Put a key in it, or unset it to have none.")
        return () if key is None else (key,)
    given = options["api_key"]
    keys = given if isinstance(given, list | tuple) else [given]
    if not keys or None in keys:
        raise InvalidValue(_EMPTY_KEY, "api_key")
    if any(type(key) not in (str, int) for key in keys):
        raise InvalidValue("api_key must be text. In YAML, put it in quotes.", "api_key")
    return tuple(map(str, keys))
