"""Opening a model as whatever its files say it is: one that generates, pools, or both."""

import logging
from dataclasses import astuple, replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from reprise.config import EngineConfig
from reprise.engine.device import choose_device, open_backend
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.loader import load_source
from reprise.engine.opening import load_tokenizer, open_source
from reprise.errors import InvalidValue, ModelError, blaming_model
from reprise.models.digest import model_digest
from reprise.models.dummy import DummyCheckpoint
from reprise.models.pooling.bert import Bert, read_bert_spec
from reprise.models.pooling.recipe import Recipe, read_recipe
from reprise.models.source import ModelSource
from reprise.pooling.encoding import InputEncoder
from reprise.pooling.job import PoolerInfo
from reprise.pooling.pooler import DecoderModel, EncoderModel, Pooler
from reprise.pooling.store import ResultStore
from reprise.text.tokenizing.tokenizer import Tokenizer
from reprise.validation import require_integer, require_token_ids

log = logging.getLogger(__name__)
_SIDE_CACHE = "1G"  # For the keys and values of a decoder that pools beside the main model.
_INHERITED = "device", "dtype", "download_dir", "enable_prefix_caching", "pooling_cache_size"


class Loaded(NamedTuple):
    generator: tuple[InputProcessor, Engine] | None
    pooler: Pooler | None


def load_any(model: str, config: EngineConfig, rank: int = 0, share: float = 1) -> Loaded:
    """A reranker that scores by answering yes or no is both, with one engine."""
    source = open_source(model, config)
    if not (recipe := read_recipe(source, config)):
        return Loaded(load_source(source, config, rank, share), None)
    pooler = _load_pooler(source, recipe, config, config.cache_dir, rank, share)
    if recipe.generates and isinstance(both := pooler.model, DecoderModel):
        return Loaded((both.processor, both.engine), pooler)
    return Loaded(None, pooler)


def load_beside(model: str, main: EngineConfig) -> Pooler:
    """It shares the main model's threads and folder, and of its settings only `_INHERITED`."""
    inherited = {name: getattr(main, name) for name in _INHERITED}
    config = EngineConfig(kv_cache_memory_bytes=_SIDE_CACHE, **inherited)
    source = open_source(model, config)
    if not (recipe := read_recipe(source, config)):
        raise ModelError(
            f"{model} is neither an embedding model nor a reranker, going by its files. Use one "
            "that has a modules.json, or serve it alone with --runner pooling."
        )
    return _load_pooler(source, recipe, config, main.cache_dir)


def _load_pooler(
    source: ModelSource,
    recipe: Recipe,
    config: EngineConfig,
    folder: str | None,
    rank: int = 0,
    share: float = 1,
) -> Pooler:
    if config.enable_lora and not recipe.generates:
        raise InvalidValue("Only a model that generates text takes adapters.", "enable_lora")
    if config.skip_tokenizer_init:
        raise InvalidValue("A pooling model needs its tokenizer.", "skip_tokenizer_init")
    if recipe.is_encoder:
        model, encoder, width, arithmetic = _load_encoder(source, recipe, config)
    else:
        model, encoder, width, arithmetic = _load_decoder(source, recipe, config, rank, share)
    has_activation = recipe.normalizes or recipe.by_sigmoid
    width = width * len(recipe.poolings) or 1
    info = PoolerInfo(recipe.task, encoder.limit, width, has_activation, recipe.dimensions)
    log.info("%s can %s texts of up to %d tokens.", source.name, recipe.task, encoder.limit)
    if not config.enable_prefix_caching:
        return Pooler(info, model, encoder, None, b"")
    store, identity = ResultStore(folder, config.pooling_cache_bytes), sha256()
    if folder:  # Other models share it, and this one's files may have changed since.
        files = source.weight_files() if config.has_weights else []
        weights = model_digest(source.config(), files, Path(folder).expanduser())
        identity.update(ascii((weights, arithmetic, astuple(recipe))).encode())
    return Pooler(info, model, encoder, store, identity.digest())


class _Parts(NamedTuple):
    model: EncoderModel | DecoderModel
    encoder: InputEncoder
    width: int
    arithmetic: str


def _load_encoder(source: ModelSource, recipe: Recipe, config: EngineConfig) -> _Parts:
    with blaming_model(source.path):
        spec = read_bert_spec(source.config())
    limit = config.context_tokens or min(recipe.max_tokens or 2**30, spec.max_positions)
    require_integer("max_model_len", limit, 1, spec.max_positions)
    tokenizer = _required(load_tokenizer(source, config), source)
    backend = open_backend(choose_device(spec, config), spec, config)
    checkpoint = source.checkpoint() if config.has_weights else DummyCheckpoint()
    model = EncoderModel(Bert(spec, recipe, checkpoint, backend, limit))
    encoder = InputEncoder(tokenizer, recipe, limit, spec.vocab_size)
    return _Parts(model, encoder, spec.encoder.width, backend.arithmetic)


def _load_decoder(
    source: ModelSource, recipe: Recipe, config: EngineConfig, rank: int, share: float
) -> _Parts:
    own = config if recipe.generates else replace(config, language_model_only=True)
    processor, engine = load_source(source, own, rank, share, recipe.output)
    tokenizer = _required(processor.optional_tokenizer, source)
    find = tokenizer.convert_tokens_to_ids
    answers = tuple(find(word) if isinstance(word, str) else word for word in recipe.answers)
    require_token_ids("the tokens for yes and no", answers, processor.vocab_size)
    # The engine keeps a place for the token that follows.
    limit = min(config.context_tokens or recipe.max_tokens or 2**30, processor.max_model_len - 1)
    encoder = InputEncoder(tokenizer, recipe, limit, processor.vocab_size)
    model = DecoderModel(processor, engine, answers)
    return _Parts(model, encoder, source.spec().hidden_size, engine.runner.arithmetic)


def _required(tokenizer: Tokenizer | None, source: ModelSource) -> Tokenizer:
    return tokenizer or source.tokenizer()  # That says what is missing.
