"""Putting an engine together from a model's name and the settings."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from reprise.backends.base import Backend
from reprise.cache.layout import Layout
from reprise.cache.pool import BlockPool
from reprise.config import EngineConfig
from reprise.engine.adapter_slots import AdapterSlots
from reprise.engine.device import choose_device, count_gpus, gpu_obstacle, open_backend
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue, ModelError
from reprise.files import user_cache_folder
from reprise.models.adapters.reader import AdapterReader
from reprise.models.adapters.sites import Sites
from reprise.models.digest import file_stamp, model_digest
from reprise.models.dummy import DummyCheckpoint
from reprise.models.families import ENCODERS
from reprise.models.families.rope import USES_LONG_FACTOR
from reprise.models.generation import read_generation_defaults
from reprise.models.hub import open_model
from reprise.models.pooling.recipe import read_recipe
from reprise.models.reader import read_decoder
from reprise.models.size import require_room
from reprise.models.source import ModelSource
from reprise.models.spec import ModelSpec, Output
from reprise.text.tokenizing.tokenizer import Tokenizer
from reprise.tiers.host import HostTier
from reprise.tiers.stack import Tiers
from reprise.tiers.store import Space
from reprise.validation import require_number

if TYPE_CHECKING:
    from reprise.engine.features import Features
    from reprise.models.vision.family import Vision

log = logging.getLogger(__name__)
_FEW_STATES = 8


def load(
    model: str, config: EngineConfig, rank: int = 0, share: float = 1
) -> tuple[InputProcessor, Engine]:
    """A model that generates text. A replica has a `rank`, and a `share` of its machine."""
    source = open_source(model, config)
    require_generating(source, config)
    return load_source(source, config, rank, share)


def require_generating(source: ModelSource, config: EngineConfig) -> None:
    if (recipe := read_recipe(source, config)) and not recipe.generates:
        raise ModelError(
            f"{source.name} does not generate text, as this needs. It can {recipe.task} texts in "
            "`LLM`, alone in `reprise serve`, or in --pooling-models beside a chat model."
        )


def load_source(
    source: ModelSource, config: EngineConfig, rank: int, share: float, output: Output = "logits"
) -> tuple[InputProcessor, Engine]:
    spec = replace(source.spec(), output=output)
    if (device := choose_device(spec, config)) == "cpu":
        require_room(source, spec, config)
    backend = open_backend(device, spec, config)
    _check_context(config, spec)
    layout = backend.layout(spec.cache)
    stated = config.num_gpu_blocks_override or (config.cache_bytes or 0) // layout.whole
    if stated and config.context_tokens:  # Any other size depends on what the weights leave.
        _context_length(config, spec, layout.longest(stated) * config.block_size)
    files = _weight_files(source, config)
    checkpoint = source.checkpoint() if config.has_weights else DummyCheckpoint()
    before = source.config(), list(map(file_stamp, files))
    defaults = read_generation_defaults(source, config.generation_config, config.sampling_overrides)
    sites = Sites(backend) if config.enable_lora else None
    with ThreadPoolExecutor(2) as meanwhile:
        loading = meanwhile.submit(load_tokenizer, source, config)
        opening = meanwhile.submit(_open_tiers, source, files, config, backend, layout)
        vision, features = load_vision(source, config, backend)
        decoder = read_decoder(
            replace(spec, feed=vision.feed if vision else None), checkpoint, backend, sites
        )
    tokenizer, tiers = loading.result(), opening.result()
    if (source.config(), list(map(file_stamp, files))) != before:
        raise ModelError(f"The model in {source.path} changed while it was loading. Start again.")

    backend.prepare(decoder.forward, spec.cache)
    blocks = config.num_gpu_blocks_override or _cache_bytes(config, backend, share) // layout.whole
    max_model_len = _context_length(config, spec, layout.longest(blocks) * config.block_size)
    runner = backend.compile(decoder.forward, spec.cache, blocks, max_model_len)
    log.info(
        "The model runs on %s. The KV cache holds %s tokens (%.3g GiB), and the context is %s.",
        backend,
        f"{blocks * config.block_size:,}",
        blocks * layout.whole / 2**30,
        f"{max_model_len:,}",
    )
    if layout.state:
        _report_states(config, layout, blocks)
    processor = InputProcessor(
        config,
        tokenizer,
        defaults,
        spec.vocab_size,
        max_model_len,
        tiers,
        layout.resumes_anywhere,
        spec.max_positions,
        vision,
        AdapterReader(sites, config) if sites else None,
    )
    pool = BlockPool(blocks, config.eviction_policy, layout, config.block_size, bool(tiers))
    adapters = AdapterSlots(sites, config.max_loras) if sites else None
    engine = Engine(config, runner, pool, tokenizer, tiers, features, adapters)
    if settings := config.kv_events:
        from reprise.engine.events.source import EventSource

        engine.follow_changes(EventSource(config, settings, rank, vision.token if vision else 0))
    return processor, engine


def check_gpu(model: str, config: EngineConfig) -> str:
    """Check and tune the GPU's kernels for a model, and return the report."""
    if config.device == "cpu":
        raise InvalidValue("Only a GPU is checked. Leave out --device cpu.", "device")
    if obstacle := gpu_obstacle(config):
        raise InvalidValue(obstacle, "device")
    source = open_source(model, config)
    spec = source.spec()
    from reprise.backends.cuda.backend import CudaBackend

    backend = CudaBackend(config.for_checkpoint(spec.quant_method), spec.family, spec.quantization)
    checkpoint = source.checkpoint() if config.has_weights else DummyCheckpoint()
    vision, _ = load_vision(source, config, backend)
    spec = replace(spec, feed=vision.feed if vision else None)
    decoder = read_decoder(
        spec, checkpoint, backend, Sites(backend) if config.enable_lora else None
    )
    return str(backend.check(decoder.forward, spec.cache))


def load_vision(
    source: ModelSource, config: EngineConfig, backend: Backend
) -> "tuple[Vision, Features] | tuple[None, None]":
    if config.skip_tokenizer_init or not config.pictures_per_prompt or not source.vision_config():
        return None, None
    from reprise.engine.features import Features
    from reprise.models.reader.encoder import EncoderReader
    from reprise.models.vision import read_vision

    unreadable = "A note stands in for each picture, since the tower is unreadable. %s"
    try:  # This comes first, since a GGUF's mmproj file is part of each picture's digest.
        checkpoint = source.vision_checkpoint() if config.has_weights else DummyCheckpoint()
    except (InvalidValue, ModelError) as error:
        log.warning(unreadable, error)
        return None, None
    if not (vision := read_vision(source, config)):
        return None, None
    if config.has_weights and vision.probe not in checkpoint:
        log.warning("%s lacks its vision tower, so a note stands in for each picture.", source.name)
        return None, None
    try:
        tower = vision.read_tower(EncoderReader(vision.encoder, checkpoint, backend))
        if source.spec().quant_method == "gguf":  # Its metadata may be silent on a variant.
            checkpoint.require_all_taken()
    except (InvalidValue, ModelError) as error:
        log.warning(unreadable, error)
        return None, None
    features = Features(vision, tower, backend, int(config.mm_processor_cache_gb * 2**30))
    backend.step_tokens += features.overshoot
    return vision, features


def open_source(model: str, config: EngineConfig) -> ModelSource:
    asked = "gguf" if config.quantization == "gguf" else config.load_format
    gguf = None if asked in ("auto", "dummy") else asked == "gguf"
    source = open_model(model, config.revision, config.download_dir, gguf, config.prefers_tekken)
    if overrides := config.model_overrides:
        source = source.with_overrides(overrides)
    # As an override, this is part of the model's identity, like everything that changes its keys.
    wanted = 0 if str(source.config().get("model_type")) in ENCODERS else config.context_tokens
    if wanted and 0 < source.spec().short_context < wanted:
        source = source.with_overrides(overrides | {USES_LONG_FACTOR: True})
    return source


def download(source: ModelSource, config: EngineConfig, copies: int) -> None:
    """Fetch the weights once for several servers on this machine, unless it has no room."""
    require_generating(source, config)
    spec = source.spec()
    if config.device == "cpu" or not count_gpus():
        require_room(source, spec, config, copies)
    _check_context(config, spec)
    _weight_files(source, config)


def _weight_files(source: ModelSource, config: EngineConfig) -> list[Path]:
    """What is wrong with the small files is said before the gigabytes arrive."""
    if not (config.tokenizer or config.skip_tokenizer_init):
        source.check_tokenizer()
    if not config.has_weights:
        return []
    if not source.is_downloaded():
        read_generation_defaults(source, config.generation_config, config.sampling_overrides)
        load_tokenizer(source, config)
    return source.weight_files()


def _check_context(config: EngineConfig, spec: ModelSpec) -> None:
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


def _report_states(config: EngineConfig, layout: Layout, blocks: int) -> None:
    states = len(layout.slots(blocks)[-1])
    log.log(
        logging.WARNING if states < _FEW_STATES else logging.INFO,
        "Each running request and each place to resume from takes a recurrent state of %.1f MiB, "
        "and the cache has room for %d.%s",
        layout.state / 2**20,
        states,
        " Little can be reused: raise --kv-cache-memory-bytes." * (states < _FEW_STATES),
    )


def _open_tiers(
    source: ModelSource, files: list[Path], config: EngineConfig, backend: Backend, layout: Layout
) -> Tiers | None:
    host, model = _open_host_tier(config, backend, layout), ""
    if config.cache_dir or config.cache_url:
        notes = config.cache_dir or user_cache_folder()
        model = model_digest(source.config(), files, Path(notes).expanduser())
    elif not host:
        return None
    space = Space(model, backend.arithmetic, config.block_size)
    tiers = Tiers(config, space, source.name, backend.backlog_bytes, host, not layout.can_rewind)
    tiers.report()
    return tiers


def _open_host_tier(config: EngineConfig, backend: Backend, layout: Layout) -> HostTier | None:
    if not config.kv_offloading_size:
        return None
    size = max(int(config.kv_offloading_size * 2**30), layout.whole + layout.state)
    if (memory := backend.host_memory(size)) is None:
        log.warning("--kv-offloading-size has no effect on a CPU. Enlarge the KV cache instead.")
        return None
    return HostTier(memory, layout)


def load_tokenizer(source: ModelSource, config: EngineConfig) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        return None
    if config.tokenizer:
        revision = config.revision if config.tokenizer == source.name else None
        other = open_model(
            config.tokenizer, revision, config.download_dir, tekken=config.prefers_tekken
        )
        return other.tokenizer(config.chat_template)
    if not source.has_tokenizer():
        log.warning("%s has no tokenizer.json, so prompts and answers are token ids.", source.path)
        return None
    return source.tokenizer(config.chat_template)


def _cache_bytes(config: EngineConfig, backend: Backend, share: float) -> int:
    if config.cache_bytes:
        return config.cache_bytes
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if space and backend.device_name == "cpu":
        gib = float(space) if space.replace(".", "", 1).isdecimal() else space
        require_number("VLLM_CPU_KVCACHE_SPACE", gib, 0, 2**20)
        if gib:
            return int(float(gib) * 2**30)
    return backend.cache_budget(config.gpu_memory_utilization, share)


def _context_length(config: EngineConfig, spec: ModelSpec, capacity: int) -> int:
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
