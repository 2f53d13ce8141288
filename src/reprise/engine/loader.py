"""Putting an engine together from a model's name and the settings."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reprise.backends.base import Backend
from reprise.cache.density import new_pool
from reprise.config import EngineConfig
from reprise.engine.engine import Engine
from reprise.engine.intake import Intake
from reprise.errors import InvalidValue, ModelError
from reprise.models.checkpoint import Checkpoint
from reprise.models.decoder import Decoder
from reprise.models.generation import read_generation_defaults
from reprise.models.hub import locate
from reprise.models.identity import identify, stamps
from reprise.models.spec import ModelSpec, read_spec
from reprise.text.tokenizer import Tokenizer
from reprise.tiers.stack import Tiers
from reprise.tiers.store import Space
from reprise.validation import require_number

log = logging.getLogger(__name__)


def load(model: str, config: EngineConfig, rank: int = 0) -> tuple[Intake, Engine]:
    """`rank` tells apart the replicas of a fleet."""
    from reprise.backends.cpu.backend import CpuBackend

    backend = CpuBackend(config)
    folder = locate(model, config.revision, config.download_dir)
    spec = read_spec(folder)
    checkpoint, unchanged = Checkpoint(folder), stamps(folder)
    if (config.context_tokens or 0) > spec.max_positions:
        raise InvalidValue(
            f"max_model_len is {config.context_tokens}, but the model has only "
            f"{spec.max_positions} positions. Lower it, or leave it out.",
            "max_model_len",
        )
    defaults = read_generation_defaults(folder, config.generation_config, config.sampling_overrides)
    with ThreadPoolExecutor(2) as meanwhile:
        loading = meanwhile.submit(load_tokenizer, folder, config)
        opening = meanwhile.submit(_open_tiers, folder, config, backend.arithmetic)
        decoder = Decoder(spec, checkpoint, backend)
    tokenizer, tiers = loading.result(), opening.result()
    if stamps(folder) != unchanged:
        raise ModelError(f"The model in {folder} changed while it was loading. Start again.")

    block_bytes = backend.block_bytes(spec.kv_shape)
    blocks = config.num_gpu_blocks_override or _cache_bytes(config, backend) // block_bytes
    max_model_len = _context_length(config, spec, blocks * config.block_size)
    runner = backend.compile(decoder.forward, spec.kv_shape, blocks)
    log.info(
        "The model runs on %s. The KV cache holds %s tokens (%.2f GiB), and the context is %s.",
        backend,
        f"{blocks * config.block_size:,}",
        blocks * block_bytes / 2**30,
        f"{max_model_len:,}",
    )
    intake = Intake(config, tokenizer, defaults, spec.vocab_size, max_model_len, tiers)
    pool = new_pool(config.eviction_policy, blocks, block_bytes)
    engine = Engine(config, runner, pool, tokenizer, tiers)
    if settings := config.kv_events:
        from reprise.engine.kv_events import EventSource

        engine.follow_changes(EventSource(config, settings, rank))
    return intake, engine


def _open_tiers(folder: Path, config: EngineConfig, arithmetic: str) -> Tiers | None:
    if not (config.cache_dir or config.cache_url):
        return None
    notes = config.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "reprise")
    model = identify(folder, Path(notes).expanduser())
    tiers = Tiers(config, Space(model, arithmetic, config.block_size), str(folder.resolve()))
    tiers.report()
    return tiers


def load_tokenizer(folder: Path, config: EngineConfig) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        return None
    if not any(folder.glob("tokenizer*")):
        log.warning("%s has no tokenizer.json, so prompts and answers are token ids.", folder)
        return None
    return Tokenizer(folder, config.chat_template)


def _cache_bytes(config: EngineConfig, backend: Backend) -> int:
    if config.cache_bytes:
        return config.cache_bytes
    if space := os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip():
        gib = float(space) if space.replace(".", "", 1).isdecimal() else space
        require_number("VLLM_CPU_KVCACHE_SPACE", gib, 0, 2**20)
        if gib:
            return int(float(gib) * 2**30)
    return backend.cache_budget(config.gpu_memory_utilization)


def _context_length(config: EngineConfig, spec: ModelSpec, capacity: int) -> int:
    wanted = config.context_tokens or spec.max_positions
    if wanted <= capacity:
        return wanted
    if config.context_tokens or not capacity:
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
