"""A tokenizer.json, adjusted by its tokenizer_config.json as transformers adjusts it."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from reprise.errors import ModelError
from reprise.files import read_text

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_pipeline(folder: Path, config: dict[str, Any]) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise ModelError(
            f"{path} is missing. Write it with transformers' AutoTokenizer and save_pretrained, "
            "or pass --skip-tokenizer-init and send token ids."
        )
    source = read_text(path)
    try:
        pipeline = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"Cannot read {path}: {error}. Download the model again.") from error
    pipeline.no_truncation()
    pipeline.no_padding()
    _set_prefix_space(pipeline, config)

    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    declared = config.get("added_tokens_decoder") or {}
    for token in (declared[id_] for id_ in sorted(declared, key=int)):
        if token["content"] not in known:
            options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
            pipeline.add_tokens([AddedToken(token["content"], **options)])
    return pipeline


def _set_prefix_space(pipeline: Tokenizer, config: dict[str, Any]) -> None:
    wanted, kind = config.get("add_prefix_space"), str(config.get("tokenizer_class"))
    sentencepiece = getattr(pipeline.model, "byte_fallback", False) and pipeline.normalizer
    if kind.startswith("LlamaTokenizer") and sentencepiece:
        # Llama 2's file would put a space after every special token, as only `legacy` asks.
        scheme = "never" if wanted is False else "always" if config.get("legacy") else "first"
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif (
        wanted
        and kind.startswith(("GPT2Tokenizer", "Qwen2Tokenizer"))
        and "add_prefix_space=True" not in repr(pipeline.pre_tokenizer)
    ):
        raise ModelError(
            "tokenizer_config.json sets add_prefix_space, and tokenizer.json does not. Save the "
            "tokenizer again with transformers, so that they agree."
        )
