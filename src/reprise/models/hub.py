"""Finding a model's files: in a folder, in the Hugging Face cache, or on the Hub."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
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
from reprise.models.huggingface.consolidated import PARAMS, ConsolidatedFolder, is_consolidated
from reprise.models.huggingface.folder import ADAPTER, PROCESSOR_FILES, ModelFolder
from reprise.models.huggingface.quantization import OPTION_FILES
from reprise.models.huggingface.tokenizer import TEKKEN, VOCABULARIES, read_templates
from reprise.models.repository import Listing, Repository
from reprise.models.source import ModelSource

log = logging.getLogger(__name__)
_MAX_NAME = 200
_SMALL_FILES = [
    "*.safetensors.index.json",
    ADAPTER,
    *OPTION_FILES,
    *PROCESSOR_FILES,
    "generation_config.json",
    "modules.json",  # This and the next are sentence-transformers'.
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    *VOCABULARIES,
    "tokenizer_config.json",
    "tokenizer.model.v*",  # It cannot be read, but it shows that the model is meant for text.
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


def open_model(
    model: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    gguf: bool | None = None,
    tekken: bool = False,
) -> ModelSource:
    """By its path or its name. One that is already on disk is found without asking the network.

    After a colon may come the GGUF file that is wanted. Without one, `gguf` says which format to
    take. By default that is safetensors, if there are any. With `tekken`, Mistral's own tokenizer
    is taken if there is one.
    """
    place, wanted = _split(model)
    if os.path.isfile(path := Path(place).expanduser()):
        if wanted or path.suffix in (".safetensors", ".json"):
            raise ModelError(f"{model} names no model. Give a GGUF file alone, or a folder.")
        return _open_gguf(path, path.parent)
    if os.path.isdir(path):
        found = (*path.glob("*"), *path.glob("*/*.gguf"))
        names = [file.relative_to(path).as_posix() for file in found]
        if wanted or _means_gguf(names, gguf):
            return _open_gguf(path / choose(place, names, wanted), path)
        kind = ConsolidatedFolder if is_consolidated(names) else ModelFolder
        return kind(path, _name_of(path), tekken)
    if os.path.lexists(path) or place.startswith((".", "/", "~")) or is_gguf(place):
        raise ModelError(f"{place} is not a folder or a file. Check the path.")
    if len(place) > _MAX_NAME:
        raise ModelError(f"{place:.80}… is too long for the name of a model. Check it.")
    return _open_repository(Repository(place, revision, cache_dir), wanted, gguf, tekken)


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


def _open_repository(
    repository: Repository, wanted: str | None, gguf: bool | None, tekken: bool
) -> ModelSource:
    """A name must mean the same files whatever else has been downloaded."""
    folder, cached = repository.cached()
    open_folder = partial(_open_folder, repository, tekken)
    if not (wanted or gguf) and PARAMS in cached and repository.default_file(folder) == PARAMS:
        return open_folder(folder, ConsolidatedFolder)
    may_be_folder = not (wanted or gguf) and "config.json" in cached
    has_other_format = _means_gguf(cached, gguf) or is_consolidated(cached)
    if may_be_folder and cached.keys() & VOCABULARIES and not has_other_format:
        return open_folder(folder)
    is_bare = not wanted and gguf is None
    meant = repository.default_file(folder) if is_bare else wanted or (gguf and DEFAULT)
    if meant and len(found := matching(whole_models(cached), meant)) == 1:
        return _open_gguf(folder / found[0], folder, repository)
    try:
        listing = repository.listing()
    except ModelError:  # Without the Hub, what is here will have to do.
        for snapshot, names in repository.cached_at_any_commit() if is_bare or meant else ():
            with suppress(ModelError):
                path = snapshot / choose(repository.name, whole_models(names), wanted)
                log.warning("Hugging Face cannot be reached, so %s is used.", path.name)
                return _open_gguf(path, snapshot, repository)
        if is_consolidated(cached) and not (wanted or gguf):
            return open_folder(folder, ConsolidatedFolder)
        if may_be_folder:
            return open_folder(folder)
        raise
    if wanted or _means_gguf(listing.sizes, gguf):
        first = choose(repository.name, listing.sizes, wanted)
        if is_bare:
            repository.remember_default_file(listing.folder, first)
        return _open_remote_gguf(repository, listing, first)
    if is_consolidated(listing.sizes):
        repository.remember_default_file(folder := repository.fetch(PARAMS).parent, PARAMS)
        return open_folder(folder, ConsolidatedFolder)
    if not may_be_folder:
        # Without a config it is no model, but it may lend its tokenizer.
        there = (name for name in ("config.json", ADAPTER, *VOCABULARIES) if name in listing.sizes)
        folder = repository.fetch(next(there, "config.json")).parent
    return open_folder(folder)


def _open_folder(
    repository: Repository, tekken: bool, folder: Path, kind: type[ModelFolder] = ModelFolder
) -> ModelSource:
    """Another program, or another version of this one, may have fetched only some of its files."""

    def fetch_weights() -> None:
        repository.fetch_into(folder, _SMALL_FILES)
        shards = [path.relative_to(folder).as_posix() for path in model.shards()]
        repository.fetch_into(folder, shards)

    model = kind(folder, _name_of(folder), tekken)
    has_vocabulary = any((folder / name).exists() for name in VOCABULARIES)
    can_chat = (folder / TEKKEN).exists() if tekken else has_vocabulary and read_templates(folder)
    can_see = any((folder / name).exists() for name in PROCESSOR_FILES) or not model.vision_config()
    if not (can_chat and can_see and model.is_downloaded()):
        try:
            # The client remembers a commit's files, so it asks the Hub only for missing ones.
            repository.fetch_into(folder, _SMALL_FILES)
        except ModelError as error:
            if not has_vocabulary:
                raise
            log.warning("Some of the model's small files may be missing. %s", error)
    return replace(model, download=fetch_weights)


def _open_gguf(path: Path, root: Path, repository: Repository | None = None) -> ModelSource:
    from reprise.models.gguf.header import File
    from reprise.models.gguf.mmproj.finding import MmprojFinder
    from reprise.models.gguf.model import GgufModel

    paths = [path.with_name(name) for name in parts_of(path.name)]
    for part in paths:
        if not part.is_file():
            raise ModelError(f"{part} is missing. Put all {len(paths)} parts in one folder.")
    finder = MmprojFinder(paths[0], root, repository)
    return GgufModel(_name_of(paths[0]), list(map(File.on_disk, paths)), finder)


def _open_remote_gguf(repository: Repository, listing: Listing, first: str) -> ModelSource:
    """Until it is downloaded, its header is read from the Hub."""
    from reprise.models.gguf.header import File
    from reprise.models.gguf.mmproj.finding import MmprojFinder
    from reprise.models.gguf.model import GgufModel

    folder, sizes, names = listing.folder, listing.sizes, parts_of(first)
    if missing := [name for name in names if name not in sizes]:
        raise ModelError(f"{repository.name} lacks {missing[0]}. Choose another quantization.")
    if all((folder / name).exists() for name in names):
        return _open_gguf(folder / first, folder, repository)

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
    finder = MmprojFinder(folder / first, folder, repository)
    return GgufModel(f"{repository.name}/{first}", files, finder, download, siblings)


def _name_of(path: Path) -> str:
    """The Hugging Face name of a downloaded model, or else its path."""
    # A file in the cache is a link to one that has no name.
    whole = (path.resolve() if path.is_dir() else path.parent.resolve() / path.name).as_posix()
    found = re.search(r"/models--([^/]+)/snapshots/[^/]+(/.+\.gguf)?$", whole)
    return found[1].replace("--", "/") + (found[2] or "") if found else whole
