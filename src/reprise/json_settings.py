"""The engine's settings that are JSON objects. `LLM` needs msgspec only if it is given one."""

import json
import operator
import re
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from reprise.errors import InvalidValue

_JsonSetting = dict[str, Any] | str | None  # A dict in Python, and JSON on the command line.
_DraftLength = Annotated[int, Meta(ge=1, le=32)]
_QueueLength = Annotated[int, Meta(ge=1, le=2**29)]
_S = TypeVar("_S", bound=Struct)


class SpeculativeConfig(Struct, forbid_unknown_fields=True):
    """vLLM's `speculative_config`. Drafts come from known text, never from a second model."""

    method: Literal["ngram", "[ngram]", "suffix"] = "ngram"
    model: Literal["ngram", "[ngram]"] = "ngram"
    num_speculative_tokens: _DraftLength | None = None
    prompt_lookup_min: _DraftLength | None = None
    prompt_lookup_max: _DraftLength | None = None  # A longer match is followed all the same.

    def __post_init__(self) -> None:
        if self.prompt_lookup_max and (self.prompt_lookup_min or 0) > self.prompt_lookup_max:
            raise ValueError("`prompt_lookup_min` is greater than `prompt_lookup_max`")


class PoolerConfig(Struct, forbid_unknown_fields=True):
    """vLLM's `pooler_config`. The model's files decide what it leaves out."""

    pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None  # The same.
    use_activation: bool | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None


class KvEventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """vLLM's `kv_events_config`, but on loopback by default."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    replay_endpoint: str = ""
    buffer_steps: _QueueLength = 10_000
    hwm: _QueueLength = 100_000
    max_queue_size: _QueueLength = 100_000  # No effect: the queue never waits for a subscriber.
    topic: str = ""
    bind: bool = True

    def for_rank(self, rank: int) -> Self:
        """The same settings, with the endpoints of one replica of a fleet."""

        def offset(endpoint: str) -> str:
            if endpoint.startswith("tcp:"):
                return re.sub(r"(?<=:)\d+$", lambda port: str(int(port[0]) + rank), endpoint)
            return f"{endpoint}_dp{rank}" if rank and endpoint else endpoint

        endpoint, replay = offset(self.endpoint), offset(self.replay_endpoint)
        return msgspec.structs.replace(self, endpoint=endpoint, replay_endpoint=replay)


def parse_kv_events(given: _JsonSetting) -> KvEventsConfig | None:
    """None if events are off."""
    options = {k: v for k, v in parse_object("kv_events_config", given).items() if v is not None}
    # As in vLLM, a wildcard or local endpoint is bound, and any other is connected to.
    binds = bool(re.search(r"\*|::|^ipc:|^inproc:", str(options.get("endpoint", "*"))))
    events = _struct("kv_events_config", {"bind": binds} | options, KvEventsConfig)
    return events if events.enable_kv_cache_events and events.publisher == "zmq" else None


def parse_object(field: str, given: _JsonSetting) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(given) if isinstance(given, str) else given or {}, dict)
    except (ValueError, msgspec.ValidationError):
        message = f'{field} must be a JSON object, such as {{"name": "value"}}.'
        raise InvalidValue(message, field) from None


def parse_pooler(given: _JsonSetting) -> PoolerConfig:
    return _struct("pooler_config", given, PoolerConfig)


def parse_speculation(given: _JsonSetting) -> SpeculativeConfig:
    return _struct("speculative_config", given, SpeculativeConfig)


def _struct(field: str, given: _JsonSetting, kind: type[_S]) -> _S:
    try:  # The hook admits NumPy's integers.
        options = msgspec.to_builtins(parse_object(field, given), enc_hook=operator.index)
        return msgspec.convert(options, kind)
    except (msgspec.ValidationError, TypeError) as error:
        example = json.dumps(msgspec.to_builtins(kind()))
        message = f"{field} cannot be used: {error}. Give any part of {example}."
        raise InvalidValue(message, field) from None
