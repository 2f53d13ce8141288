"""What generation_config.json says about sampling and stopping."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.errors import InvalidValue, ModelError
from reprise.files import read_json
from reprise.models.source import ModelSource
from reprise.sampling_params import SamplingParams
from reprise.validation import require_choice

_FILE = "generation_config.json"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_OVERRIDABLE = (*_SAMPLING, "max_new_tokens", "eos_token_id")


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    max_tokens: int | None
    eos_token_ids: frozenset[int]


def read_generation_defaults(
    model: ModelSource, source: str, overrides: dict[str, Any]
) -> GenerationDefaults:
    """`source` is auto for the model's own defaults, vllm for neutral ones, or another folder."""
    own = model.generation_config()
    if source in ("auto", "vllm"):
        chosen = own if source == "auto" else {}
    else:
        chosen = read_json(Path(source).expanduser() / _FILE)
    for name in overrides:
        require_choice("A key of override_generation_config", name, _OVERRIDABLE)
    chosen = chosen | overrides

    eos_token_ids: list[int] = []
    options = model.config()
    for config in (own, chosen, options, options.get("text_config") or {}):
        if (ids := config.get("eos_token_id")) is not None:
            # Some configs say -1 for none.
            eos_token_ids += [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if id_ != -1]
    if not all(isinstance(token, int) and token >= 0 for token in eos_token_ids):
        raise ModelError(f"Fix eos_token_id in config.json or {_FILE}: it must hold token ids.")
    sampling = {name: chosen[name] for name in _SAMPLING if chosen.get(name) is not None}
    max_tokens = chosen.get("max_new_tokens")
    try:
        SamplingParams(**sampling, max_tokens=max_tokens)
    except InvalidValue as error:
        raise ModelError(
            f"Fix the sampling defaults ({_FILE}, or a GGUF's general.sampling), or pass "
            f"--generation-config vllm: {error}"
        ) from error
    return GenerationDefaults(sampling, max_tokens, frozenset(eos_token_ids))
