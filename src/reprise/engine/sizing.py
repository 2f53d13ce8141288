"""How large the KV cache and the context are, and what to say if they do not fit."""

import logging
import os

from reprise.backends.base import Backend
from reprise.cache.layout import Layout
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.models.spec import ModelSpec
from reprise.validation import require_number

log = logging.getLogger(__name__)
_FEW_STATES = 8


def check_context(config: EngineConfig, spec: ModelSpec) -> None:
    wanted, most = config.context_tokens, spec.max_positions
    if not wanted and 0 < spec.short_context < most:
        advice = "The context is %d tokens. --max-model-len may raise it to %d, at a small cost in "
        log.warning(advice + "the quality of short answers.", spec.short_context, most)
    if not wanted or wanted <= most:
        return
    excess = f"max_model_len is {wanted}, but the model has only {most} positions."
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() not in ("1", "true"):
        raise InvalidValue(
            f"{excess} Lower it, stretch the model with --rope-scaling, or set "
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.",
            "max_model_len",
        )
    log.warning("%s Beyond those, its answers may be nonsense.", excess)


def context_length(config: EngineConfig, spec: ModelSpec, capacity: int) -> int:
    wanted = config.context_tokens or min(spec.short_context or 2**30, spec.max_positions)
    if wanted <= capacity:
        return wanted
    if capacity <= 0:
        raise InvalidValue(
            "No memory is left for the KV cache. Raise --gpu-memory-utilization or "
            "--kv-cache-memory-bytes, or use a smaller model.",
            "kv_cache_memory_bytes",
        )
    if config.context_tokens:
        raise InvalidValue(
            f"The KV cache holds {capacity} tokens, too few for a context of {wanted}. Lower "
            "--max-model-len, or enlarge the cache with --kv-cache-memory-bytes.",
            "max_model_len",
        )
    log.warning(
        "The context is cut from %d to %d tokens, which is all that the KV cache holds. "
        "For more, enlarge the cache with --kv-cache-memory-bytes.",
        wanted,
        capacity,
    )
    return capacity


def cache_bytes(config: EngineConfig, backend: Backend, share: float) -> int:
    if config.cache_bytes:
        return config.cache_bytes
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if space and backend.device_name == "cpu":
        gib = float(space) if space.replace(".", "", 1).isdecimal() else space
        require_number("VLLM_CPU_KVCACHE_SPACE", gib, 0, 2**20)
        if gib:
            return int(float(gib) * 2**30)
    return backend.cache_budget(config.gpu_memory_utilization, share)


def report_states(config: EngineConfig, layout: Layout, blocks: int) -> None:
    states = len(layout.slots(blocks)[-1])
    log.log(
        logging.WARNING if states < _FEW_STATES else logging.INFO,
        "Each running request and each place to resume from takes a recurrent state of %.1f MiB, "
        "and the cache has room for %d.%s",
        layout.state / 2**20,
        states,
        " Little can be reused: raise --kv-cache-memory-bytes." * (states < _FEW_STATES),
    )
