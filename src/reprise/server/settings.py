"""The server's settings: the flags of `reprise serve` that the engine does not see."""

from dataclasses import dataclass, field

from reprise.errors import InvalidValue
from reprise.json_settings import parse_object
from reprise.validation import require_integer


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
    pooling_models: tuple[str, ...] = ()
    """Embedding models and rerankers to serve beside the main one, each as MODEL or NAME=MODEL."""
    lora_modules: tuple[str, ...] = ()
    """Adapters to serve, each as NAME=PATH. A request chooses one by its name, as its model."""
    allow_runtime_lora_updating: bool = False
    """Let every API key load and unload adapters, from any folder that the server can read."""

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
    exit_on_failure: bool = False
    """Exit if the engine fails, to be restarted. Otherwise the server stays up and answers 503."""
    warm: tuple[str, ...] = ()
    """Files of prefixes to compute before serving, for each key. See `reprise cache warm`."""
    compute_next_turns: bool = True
    """While idle, compute a reply as the template will rewrite it, so that the next turn hits."""
    request_log: str | None = None
    """A file to append each request to, prompt and all, for `reprise analyze`."""
    store_responses: bool = True
    """Keep what /v1/responses gives, for previous_response_id. With --cache-dir, it is on disk."""

    enable_prompt_tokens_details: bool = True
    """Accepted for vLLM's launch lines. Cached tokens are always reported."""
    enable_force_include_usage: bool = False
    """End every stream with its usage, whether or not the client asks."""
    enable_tokenizer_info_endpoint: bool = False
    """Serve /tokenizer_info, which shows the chat template."""
    disable_uvicorn_access_log: bool = False
    """Log only the requests that are refused or fail."""
    disable_access_log_for_endpoints: str = "/health,/ping,/metrics,/dashboard/data"
    """Paths that are logged only when refused, with commas between them."""
    disable_log_stats: bool = False
    """Do not log the recent throughput and hit rate."""

    def __post_init__(self) -> None:
        require_integer("port", self.port, 0, 65535)
        require_integer("max_num_queued_reqs", self.max_num_queued_reqs, 1)
        require_integer("shutdown_timeout", self.shutdown_timeout, 0)
        if not all(self.api_key):  # An empty key would match every request that sends none.
            raise InvalidValue("api_key is empty. Check where it comes from.", "api_key")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise InvalidValue("ssl_keyfile needs --ssl-certfile. Add that.", "ssl_keyfile")
        _ = self.adapter_paths, self.pooling_paths

    @property
    def adapter_paths(self) -> list[tuple[str, str]]:
        return [_named_path("lora_modules", entry) for entry in self.lora_modules]

    @property
    def pooling_paths(self) -> list[tuple[str, str]]:
        named = (
            entry if "=" in entry or entry[:1] == "{" else f"{entry}={entry}"
            for entry in self.pooling_models
        )
        return [_named_path("pooling_models", entry) for entry in named]


def _named_path(field: str, entry: str) -> tuple[str, str]:
    """From NAME=PATH or, as vLLM also has it, a JSON object with a name and a path."""
    name, _, path = entry.partition("=")
    if entry.lstrip().startswith("{"):
        named = parse_object(field, entry)
        name, path = (str(named.get(key) or "") for key in ("name", "path"))
    if not (name.strip() and path.strip()):
        raise InvalidValue(
            f"{field} needs entries of the form NAME=PATH, not {entry!r:.200}.", field
        )
    return name.strip(), path.strip()
