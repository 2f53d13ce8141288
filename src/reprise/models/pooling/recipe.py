"""What a model's own files say to make of its outputs, as sentence-transformers reads them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from reprise.backends.base import Floats
from reprise.config import EngineConfig
from reprise.errors import InvalidValue, blaming_model
from reprise.models.families import ENCODERS
from reprise.models.source import ModelSource
from reprise.models.spec import Output
from reprise.validation import object_in, require_choice, require_integer, require_type

Task = Literal["embed", "score"]
# From a row for each token to one row.
POOLINGS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1, dtype="f")),
    "lasttoken": lambda rows: rows[-1],
}
# Older files have a flag for each: pooling_mode_ and its name, with these endings.
_FLAG_ENDINGS = {"cls": "_token", "max": "_tokens", "mean": "_tokens", "weightedmean": "_tokens"}
_VLLM_POOLINGS = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
_GGUF_LAST = 3  # llama.cpp's number for the pooling of that name.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Task
    is_encoder: bool
    poolings: tuple[str, ...] = ()  # Their results stand side by side.
    normalizes: bool = False
    by_sigmoid: bool = False  # Whether a score is a probability, or a logit.
    # For a model that scores by answering: its token for yes and, if it counts, the one for no.
    answers: tuple[int | str, ...] = ()
    max_tokens: int | None = None
    dimensions: int | None = None  # A vector is cut to so many.
    lowercases: bool = False  # Before the tokenizer sees a text.
    is_uncased: bool | None = None  # Whether BERT's tokenizer itself does so, if its config says.
    prompt: str = ""  # What stands before each text, unless a request has its own instruction.

    @property
    def output(self) -> Output:
        """What its decoder must give."""
        return "logits" if self.answers else "hidden" if self.task == "embed" else "score"

    @property
    def generates(self) -> bool:
        return not self.is_encoder and self.output == "logits"


def read_recipe(source: ModelSource, config: EngineConfig) -> Recipe | None:
    """None for a model that only generates text."""
    if config.runner == "generate":
        return None
    with blaming_model(source.path):
        recipe = _by_kind(source, config.wants_pooling)
        recipe = recipe and _with_input_rules(recipe, source)
        return _with_overrides(recipe, config) if recipe and config.pooler_config else recipe


def _by_kind(source: ModelSource, is_asked: bool) -> Recipe | None:
    config, modules = source.config(), _modules(source)
    is_encoder = str(config.get("model_type")) in ENCODERS
    if (pooling := modules.get("Pooling")) is not None:
        poolings = _poolings(pooling, is_encoder)
        return Recipe(
            task="embed",
            is_encoder=is_encoder,
            poolings=poolings,
            normalizes="Normalize" in modules,
        )
    scoring = Recipe(task="score", is_encoder=is_encoder, by_sigmoid=_is_by_sigmoid(source))
    if answers := _answers(config, modules):
        return replace(scoring, answers=answers)
    if "ForSequenceClassification" in str(config.get("architectures")):
        if config.get("num_labels", len(config.get("id2label") or "01")) != 1:
            name = config["architectures"]
            raise InvalidValue(f"{name} has several classes here. Use a reranker, which has one.")
        return scoring
    if is_encoder:
        return Recipe(task="embed", is_encoder=True, poolings=("mean",))
    if is_asked or config.get("pooling_type"):
        require_choice("pooling_type", config.get("pooling_type") or _GGUF_LAST, [_GGUF_LAST])
        return Recipe(task="embed", is_encoder=False, poolings=("lasttoken",), normalizes=True)
    return None


def _modules(source: ModelSource) -> dict[str, dict[str, Any]]:
    """The config of each, by its class's name."""
    modules = {}
    for module in source.side_file("modules.json", list):
        require_type("Each entry of modules.json", module, dict, "an object")
        kind, path = str(module.get("type")).rpartition(".")[2], module.get("path")
        if kind in ("Pooling", "LogitScore"):
            modules[kind] = source.side_file(f"{path}/config.json", dict)
            if not modules[kind]:
                raise InvalidValue(f"{path}/config.json is missing. Download the model again.")
        elif kind == "Normalize":
            modules[kind] = {}
        elif kind != "Transformer" or path:
            raise InvalidValue(f"the module {kind:.50} of modules.json is not supported.")
    return modules


def _poolings(options: Mapping[str, Any], is_encoder: bool) -> tuple[str, ...]:
    flags = {name: f"pooling_mode_{name}{_FLAG_ENDINGS.get(name, '')}" for name in POOLINGS}
    older = [name for name, flag in flags.items() if options.get(flag)]
    given = options.get("pooling_mode") or older or "mean"
    poolings = tuple(given) if isinstance(given, list) else (given,)
    for pooling in poolings:  # A hit leaves a decoder's earlier rows uncomputed.
        require_choice("pooling_mode", pooling, list(POOLINGS) if is_encoder else ["lasttoken"])
    return poolings


def _answers(config: Mapping[str, Any], modules: Mapping[str, Any]) -> tuple[int | str, ...]:
    if words := config.get("classifier_from_token"):  # As vLLM is told, with no first.
        require_type("classifier_from_token", words, list)
        return tuple(map(str, words[::-1]))
    ids = (modules.get("LogitScore", {}).get(f"{word}_token_id") for word in ("true", "false"))
    return tuple(token for token in ids if token is not None)


def _is_by_sigmoid(source: ModelSource) -> bool:
    config = source.config()
    name = (
        source.side_file("config_sentence_transformers.json", dict).get("activation_fn")
        or dict(config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    kind = str(name or "Sigmoid").rpartition(".")[2]
    require_choice("activation_fn", kind, ("Sigmoid", "Identity"))
    return kind == "Sigmoid"


def _with_input_rules(recipe: Recipe, source: ModelSource) -> Recipe:
    own, model, tokenizer = (
        source.side_file(f"{name}.json", dict)
        for name in ("sentence_bert_config", "config_sentence_transformers", "tokenizer_config")
    )
    prompt = str(object_in(model, "prompts").get(str(model.get("default_prompt_name"))) or "")
    if prompt and not _modules(source).get("Pooling", {}).get("include_prompt", True):
        raise InvalidValue("include_prompt = false is not supported.")
    if (dimensions := model.get("truncate_dim")) is not None:
        require_integer("truncate_dim", dimensions, 1)
    is_uncased = tokenizer.get("do_lower_case")
    return replace(
        recipe,
        max_tokens=_max_tokens(own, tokenizer),
        dimensions=dimensions if recipe.task == "embed" else None,
        lowercases=bool(own.get("do_lower_case")),
        is_uncased=None if is_uncased is None else bool(is_uncased),
        prompt=prompt,
    )


def _max_tokens(own: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> int | None:
    given = object_in(own, "processing_kwargs")
    options = object_in(given, "common") | object_in(given, "text")
    for name in sorted(options.keys() - {"max_length", "padding", "padding_side", "truncation"}):
        raise InvalidValue(f"{name:.50} in processing_kwargs is not supported.")
    most = options.get("max_length") or own.get("max_seq_length")
    if (most := most or tokenizer.get("model_max_length")) is None:
        return None
    most = int(most) if isinstance(most, float) and most.is_integer() else most
    require_integer("max_seq_length", most, 1)
    return int(most)


def _with_overrides(recipe: Recipe, config: EngineConfig) -> Recipe:
    given = config.pooler
    if (is_on := given.use_activation) is not None:
        embeds = recipe.task == "embed"
        recipe = replace(recipe, normalizes=is_on and embeds, by_sigmoid=is_on and not embeds)
    if recipe.task != "embed":
        return recipe
    if name := given.pooling_type or given.seq_pooling_type:
        poolings = _poolings({"pooling_mode": _VLLM_POOLINGS[name]}, recipe.is_encoder)
        recipe = replace(recipe, poolings=poolings)
    return replace(recipe, dimensions=given.dimensions or recipe.dimensions)
