"""Finding a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reprise.errors import ModelError
from reprise.models.huggingface.checkpoint import INDEX, shard_paths
from reprise.models.huggingface.folder import ModelFolder
from reprise.models.source import ModelSource

_SMALL_FILES = [
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def open_model(
    model: str, revision: str | None = None, cache_dir: str | None = None
) -> ModelSource:
    """By its path or its name. One that is already on disk is found without asking the network."""
    if (folder := Path(model).expanduser()).is_dir():
        return ModelFolder(folder, _name_of(folder))
    if folder.exists() or model.startswith((".", "/", "~")):
        raise ModelError(f"{model} is not a folder. Give the folder that holds config.json.")

    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

    def fetch(names: list[str]) -> None:
        with _explaining_errors(model, revision):
            # The folder is named after its commit, so no file can come from a later one.
            snapshot_download(
                model, allow_patterns=names, revision=folder.name, cache_dir=cache_dir
            )

    def fetch_weights() -> None:
        fetch(_SMALL_FILES)  # The weights come last, so a folder that has them has everything.
        fetch([path.relative_to(folder).as_posix() for path in shard_paths(folder)])

    with _explaining_errors(model, revision):
        config = try_to_load_from_cache(model, "config.json", cache_dir, revision)
        if not isinstance(config, str):
            config = hf_hub_download(model, "config.json", revision=revision, cache_dir=cache_dir)
    folder = Path(config).parent
    if not all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        fetch(_SMALL_FILES)
    return ModelFolder(folder, _name_of(folder), fetch_weights)


def locate(model: str, revision: str | None = None, cache_dir: str | None = None) -> Path:
    """Where the model is on this machine, once all of it has been downloaded."""
    source = open_model(model, revision, cache_dir)
    source.weight_files()
    return source.path


@contextmanager
def _explaining_errors(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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


def _name_of(folder: Path) -> str:
    """The Hugging Face name of a downloaded model, or else its path."""
    path = folder.resolve().as_posix()
    found = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path)
    return found[1].replace("--", "/") if found else path
