"""Putting an engine together from a model's name and the settings."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from reprise.backends.base import Backend
from reprise.cache.layout import Layout
from reprise.cache.pool import BlockPool
from reprise.config import EngineConfig
from reprise.engine.adapter_slots import AdapterSlots
from reprise.engine.device import choose_device, gpu_obstacle, open_backend
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.opening import fetch_weights, load_tokenizer, open_source, require_generating
from reprise.engine.sizing import cache_bytes, check_context, context_length, report_states
from reprise.errors import InvalidValue, ModelError
from reprise.files import user_cache_folder
from reprise.models.adapters.reader import AdapterReader
from reprise.models.adapters.sites import Sites
from reprise.models.digest import file_stamp, model_digest
from reprise.models.dummy import DummyCheckpoint
from reprise.models.generation import read_generation_defaults
from reprise.models.reader import read_decoder
from reprise.models.size import require_room
from reprise.models.source import ModelSource
from reprise.models.spec import Output
from reprise.tiers.host import HostTier
from reprise.tiers.stack import Tiers
from reprise.tiers.store import Space

if TYPE_CHECKING:
    from reprise.engine.features import Features
    from reprise.models.vision.family import Vision

log = logging.getLogger(__name__)


def load(
    model: str, config: EngineConfig, rank: int = 0, share: float = 1
) -> tuple[InputProcessor, Engine]:
    """A model that generates text. A replica has a `rank`, and a `share` of its machine."""
    source = open_source(model, config)
    require_generating(source, config)
    return load_source(source, config, rank, share)


def load_source(
    source: ModelSource, config: EngineConfig, rank: int, share: float, output: Output = "logits"
) -> tuple[InputProcessor, Engine]:
    spec = replace(source.spec(), output=output)
    if (device := choose_device(spec, config)) == "cpu":
        require_room(source, spec, config)
    backend = open_backend(device, spec, config)
    check_context(config, spec)
    layout = backend.layout(spec.cache)
    stated = config.num_gpu_blocks_override or (config.cache_bytes or 0) // layout.whole
    if stated and config.context_tokens:  # Any other size depends on what the weights leave.
        context_length(config, spec, layout.longest(stated) * config.block_size)
    files = fetch_weights(source, config)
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
    blocks = config.num_gpu_blocks_override or cache_bytes(config, backend, share) // layout.whole
    max_model_len = context_length(config, spec, layout.longest(blocks) * config.block_size)
    runner = backend.compile(decoder.forward, spec.cache, blocks, max_model_len)
    log.info(
        "The model runs on %s. The KV cache holds %s tokens (%.3g GiB), and the context is %s.",
        backend,
        f"{blocks * config.block_size:,}",
        blocks * layout.whole / 2**30,
        f"{max_model_len:,}",
    )
    if layout.state:
        report_states(config, layout, blocks)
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
