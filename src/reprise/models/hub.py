"""Finding a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from reprise.errors import ModelError
from reprise.models.gguf.names import (
    DEFAULT,
    choose,
    is_gguf,
    matching,
    models_among,
    parts_of,
    whole_models,
)
from reprise.models.huggingface.checkpoint import INDEX, shard_paths
from reprise.models.huggingface.folder import ModelFolder
from reprise.models.huggingface.quantization import OPTION_FILES
from reprise.models.repository import Listing, Repository
from reprise.models.source import ModelSource

log = logging.getLogger(__name__)
_MAX_NAME = 200
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    INDEX,
    *OPTION_FILES,
    "generation_config.json",
    *_TOKENIZER_FILES,
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def open_model(
    model: str, revision: str | None = None, cache_dir: str | None = None, gguf: bool | None = None
) -> ModelSource:
    """By its path or its name. One that is already on disk is found without asking the network.

    After a colon may come the GGUF file that is wanted. Without one, `gguf` says which format to
    take. By default that is safetensors, if there are any.
    """
    place, wanted = _split(model)
    if os.path.isfile(path := Path(place).expanduser()):
        if wanted or path.suffix in (".safetensors", ".json"):
            raise ModelError(f"{model} names no model. Give a GGUF file alone, or a folder.")
        return _open_gguf(path)
    if os.path.isdir(path):
        found = (*path.glob("*"), *path.glob("*/*.gguf"))
        names = [file.relative_to(path).as_posix() for file in found]
        if wanted or _means_gguf(names, gguf):
            return _open_gguf(path / choose(place, names, wanted))
        return ModelFolder(path, _name_of(path))
    if os.path.lexists(path) or place.startswith((".", "/", "~")) or is_gguf(place):
        raise ModelError(f"{place} is not a folder or a file. Check the path.")
    if len(place) > _MAX_NAME:
        raise ModelError(f"{place:.80}… is too long for the name of a model. Check it.")
    return _open_repository(Repository(place, revision, cache_dir), wanted, gguf)


def locate(model: str, revision: str | None = None, cache_dir: str | None = None) -> Path:
    """Where the model is on this machine, once all of it has been downloaded."""
    source = open_model(model, revision, cache_dir)
    source.weight_files()
    return source.path


def _split(model: str) -> tuple[str, str | None]:
    """Into a path or a repository, and what is wanted of its GGUF files."""
    if not os.path.exists(os.path.expanduser(model)):
        if found := re.fullmatch(r"(.+):([^:]+)", model):
            return found[1], found[2]
        found = re.fullmatch(r"(\w[^/]*/[^/]+)/(.+\.gguf)", model)
        if found and not os.path.exists(model.partition("/")[0]):
            return found[1], found[2]
    return model, None


def _means_gguf(names: Collection[str], gguf: bool | None) -> bool:
    """A repository of GGUF files often has the original's config.json too."""
    has_original = "config.json" in names and any(".safetensors" in name for name in names)
    return bool(models_among(names)) and not has_original if gguf is None else gguf


def _open_repository(repository: Repository, wanted: str | None, gguf: bool | None) -> ModelSource:
    """A name must mean the same files whatever else has been downloaded."""
    folder, cached = repository.cached()
    may_be_folder = not (wanted or gguf) and "config.json" in cached
    if may_be_folder and cached.keys() >= set(_TOKENIZER_FILES) and not _means_gguf(cached, gguf):
        return _open_folder(repository, folder)
    is_bare = not wanted and gguf is None
    meant = repository.default_file(folder) if is_bare else wanted or (gguf and DEFAULT)
    if meant and len(found := matching(whole_models(cached), meant)) == 1:
        return _open_gguf(folder / found[0])
    try:
        listing = repository.listing()
    except ModelError:  # Without the Hub, what is here will have to do.
        for snapshot, names in repository.cached_at_any_commit() if is_bare or meant else ():
            with suppress(ModelError):
                path = snapshot / choose(repository.name, whole_models(names), wanted)
                log.warning("Hugging Face cannot be reached, so %s is used.", path.name)
                return _open_gguf(path)
        if may_be_folder:
            return _open_folder(repository, folder)
        raise
    if wanted or _means_gguf(listing.sizes, gguf):
        first = choose(repository.name, listing.sizes, wanted)
        if is_bare:
            repository.remember_default_file(listing.folder, first)
        return _open_remote_gguf(repository, listing, first)
    if not may_be_folder:
        has_only_tokenizer = (
            "config.json" not in listing.sizes and "tokenizer.json" in listing.sizes
        )
        folder = repository.fetch("tokenizer.json" if has_only_tokenizer else "config.json").parent
    return _open_folder(repository, folder)


def _open_folder(repository: Repository, folder: Path) -> ModelSource:
    def fetch_weights() -> None:
        # The weights come last, so a folder that has them has everything.
        repository.fetch_into(folder, _SMALL_FILES)
        shards = [path.relative_to(folder).as_posix() for path in shard_paths(folder)]
        repository.fetch_into(folder, shards)

    if not all((folder / name).exists() for name in _TOKENIZER_FILES):
        repository.fetch_into(folder, _SMALL_FILES)
    return ModelFolder(folder, _name_of(folder), fetch_weights)


def _open_gguf(path: Path) -> ModelSource:
    from reprise.models.gguf.header import File
    from reprise.models.gguf.model import GgufModel

    paths = [path.with_name(name) for name in parts_of(path.name)]
    for part in paths:
        if not part.is_file():
            raise ModelError(f"{part} is missing. Put all {len(paths)} parts in one folder.")
    return GgufModel(_name_of(paths[0]), list(map(File.on_disk, paths)))


def _open_remote_gguf(repository: Repository, listing: Listing, first: str) -> ModelSource:
    """Until it is downloaded, its header is read from the Hub."""
    from reprise.models.gguf.header import File
    from reprise.models.gguf.model import GgufModel

    folder, sizes, names = listing.folder, listing.sizes, parts_of(first)
    if missing := [name for name in names if name not in sizes]:
        raise ModelError(f"{repository.name} lacks {missing[0]}. Choose another quantization.")
    if all((folder / name).exists() for name in names):
        return _open_gguf(folder / first)

    def download() -> None:
        for name in names:
            repository.fetch(name)
            if not (folder / name).exists():
                raise ModelError(f"{repository.name} changed while it was loading. Start again.")

    files = [
        File(folder / name, sizes[name], partial(repository.read, folder.name, name))
        for name in names
    ]
    siblings = {
        f"{repository.name}:{label}": sum(sizes.get(part, 0) for part in parts_of(name))
        for label, name in models_among(sizes).items()
    }
    return GgufModel(f"{repository.name}/{first}", files, download, siblings)


def _name_of(path: Path) -> str:
    """The Hugging Face name of a downloaded model, or else its path."""
    # A file in the cache is a link to one that has no name.
    whole = (path.resolve() if path.is_dir() else path.parent.resolve() / path.name).as_posix()
    found = re.search(r"/models--([^/]+)/snapshots/[^/]+(/.+\.gguf)?$", whole)
    return found[1].replace("--", "/") + (found[2] or "") if found else whole
