"""Finding a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import re
from pathlib import Path
from typing import Any

from reprise.errors import ModelError
from reprise.models.checkpoint import INDEX, shard_names
from reprise.models.spec import read_spec

_SMALL_FILES = [
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def locate(
    model: str, revision: str | None = None, cache_dir: str | None = None, *, weights: bool = True
) -> Path:
    """The model's folder. One that is already on disk is found without asking the network."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.exists() or model.startswith((".", "/", "~")):
        raise ModelError(f"{model} is not a folder. Give the folder that holds config.json.")

    from huggingface_hub import errors, try_to_load_from_cache

    where: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir}
    try:
        config = try_to_load_from_cache(model, "config.json", **where)
        if isinstance(config, str) and _is_complete(Path(config).parent, weights):
            return Path(config).parent
        return _download(model, where, weights)
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, then set "
            "HF_TOKEN to a token from https://huggingface.co/settings/tokens."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{model} has no revision {revision}. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{model} is neither a folder nor a model on Hugging Face. Check the name or, if "
            "the model is private, set HF_TOKEN."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(
            f"{model} has no config.json. Use a repository in the transformers format, not GGUF."
        ) from error
    except (OSError, errors.HfHubHTTPError) as error:
        raise ModelError(
            f"{model} is not on this machine, and could not be downloaded. Check the name and the "
            f"network. Hugging Face's client says: {error}"
        ) from error


def _is_complete(folder: Path, weights: bool) -> bool:
    needed = ["tokenizer.json", "tokenizer_config.json", *(shard_names(folder) if weights else ())]
    return all((folder / name).exists() for name in needed)


def _download(model: str, where: dict[str, Any], weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    folder = Path(hf_hub_download(model, "config.json", **where)).parent
    if weights:
        read_spec(folder)  # A model that cannot run is refused before its gigabytes arrive.
    # The weights come last, so a folder that has them has everything.
    snapshot_download(model, allow_patterns=_SMALL_FILES, **where)
    if weights:
        snapshot_download(model, allow_patterns=shard_names(folder), **where)
    return folder


def name_of(folder: Path) -> str:
    """The Hugging Face name of a downloaded model, or else its path."""
    path = folder.resolve().as_posix()
    found = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path)
    return found[1].replace("--", "/") if found else path
