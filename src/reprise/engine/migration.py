"""Recomputing what a cache folder holds in another arithmetic."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from reprise.cache.forest import Forest
from reprise.cache.labels import Namespace
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.request import RequestOptions
from reprise.errors import InvalidValue
from reprise.sampling_params import SamplingParams
from reprise.tiers.catalog import Shelf, hollow, remove
from reprise.tiers.database import Database

log = logging.getLogger(__name__)
_ONE_TOKEN = SamplingParams(max_tokens=1, detokenize=False)


def migrate(
    processor: InputProcessor, engine: Engine, progress: Callable[[Any], Iterable[Any]]
) -> int:
    """Returns the tokens computed. If it is interrupted, running it again goes on."""
    tiers = engine.tiers
    assert tiers
    assert tiers.disk
    assert tiers.disk_tier
    disk, database = tiers.disk_tier, tiers.disk.database
    old = [shelf for shelf in tiers.shelves() if shelf.space != tiers.space]
    forests = {shelf: Forest(tiers.labels(shelf)) for shelf in old}
    ends = {shelf: forest.leaves() for shelf, forest in forests.items()}
    resumable = {shelf: tiers.resumable(shelf) for shelf in old}
    longest = max((tokens for leaves in ends.values() for tokens in leaves.values()), default=0)
    if longest >= processor.max_model_len:
        raise InvalidValue(
            f"The folder holds a prefix of {longest} tokens. Migrate it with a --max-model-len "
            "and a KV cache as large as the server had."
        )

    def change(action: Callable[[Database, Shelf], None]) -> None:
        tiers.flush()
        for shelf in old:
            if disk.counts.errors or not disk.change(partial(action, database, shelf)).result():
                raise InvalidValue("The folder cannot be written. Mend that, and migrate again.")

    change(hollow)
    # In the order of their last use, so that they are evicted in the same order as before.
    work = [(shelf, key) for shelf in old for key in forests[shelf].labels if key in ends[shelf]]
    for shelf, key in progress(work):
        chain = forests[shelf].chain(key, engine.config.block_size)
        options = RequestOptions(tenant=shelf.realm, namespace=Namespace(shelf.realm))
        size = shelf.space.block_size
        keys = enumerate(forests[shelf].chain(key, size).keys(ends[shelf][key] // size), start=1)
        states = [blocks * size for blocks, own in keys if own in resumable[shelf]]
        list(engine.run([processor.request_for(chain, _ONE_TOKEN, options).resumable_at(states)]))
    change(remove)
    if tiers.disk.evictions or tiers.disk.refusals:
        log.warning("Not all of it fits --cache-dir-size now, so the least recently used is gone.")
    return engine.counts.computed
