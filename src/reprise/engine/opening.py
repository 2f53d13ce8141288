"""Finding a model's files as the settings ask, and fetching them once they look sound."""

import logging
from pathlib import Path

from reprise.config import EngineConfig
from reprise.engine.device import count_gpus
from reprise.engine.sizing import check_context
from reprise.errors import ModelError
from reprise.models.families import ENCODERS
from reprise.models.families.rope import USES_LONG_FACTOR
from reprise.models.generation import read_generation_defaults
from reprise.models.hub import open_model
from reprise.models.pooling.recipe import read_recipe
from reprise.models.size import require_room
from reprise.models.source import ModelSource
from reprise.text.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)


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


def require_generating(source: ModelSource, config: EngineConfig) -> None:
    if (recipe := read_recipe(source, config)) and not recipe.generates:
        raise ModelError(
            f"{source.name} does not generate text, as this needs. It can {recipe.task} texts in "
            "`LLM`, alone in `reprise serve`, or in --pooling-models beside a chat model."
        )


def download(source: ModelSource, config: EngineConfig, copies: int) -> None:
    """Fetch the weights once for several servers on this machine, unless it has no room."""
    require_generating(source, config)
    spec = source.spec()
    if config.device == "cpu" or not count_gpus():
        require_room(source, spec, config, copies)
    check_context(config, spec)
    fetch_weights(source, config)


def fetch_weights(source: ModelSource, config: EngineConfig) -> list[Path]:
    """What is wrong with the small files is said before the gigabytes arrive."""
    if not (config.tokenizer or config.skip_tokenizer_init):
        source.check_tokenizer()
    if not config.has_weights:
        return []
    if not source.is_downloaded():
        read_generation_defaults(source, config.generation_config, config.sampling_overrides)
        load_tokenizer(source, config)
    return source.weight_files()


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
