"""The server's settings: the flags of `reprise serve` that the engine does not see."""

from dataclasses import dataclass

from reprise.validation import require_integer


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 opens the server to other machines."""
    port: int = 8000
    """The port to listen on. 0 takes any free one."""
    served_model_name: tuple[str, ...] = ()
    """Names that clients may use for the model. Replies carry the first."""
    enable_prompt_tokens_details: bool = True
    """Accepted for vLLM's launch lines. Cached tokens are always reported."""
    enable_force_include_usage: bool = False
    """End every stream with its usage, whether or not the client asks."""
    disable_log_stats: bool = False
    """Do not log the recent throughput and hit rate."""

    def __post_init__(self) -> None:
        require_integer("port", self.port, 0, 65535)
