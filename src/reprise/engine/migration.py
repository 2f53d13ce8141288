"""Recomputing what a cache folder holds in another arithmetic."""

import logging
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any

from reprise.cache.labels import FIRST_PICTURE_ID, Namespace, is_adapted
from reprise.cache.tree import PrefixTree
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.request import RequestOptions
from reprise.errors import InvalidValue
from reprise.sampling_params import SamplingParams
from reprise.tiers.catalog import Partition, drop_payloads, remove
from reprise.tiers.database import Database

log = logging.getLogger(__name__)
_ONE_TOKEN = SamplingParams(max_tokens=1, detokenize=False)


def migrate(
    processor: InputProcessor, engine: Engine, progress: Callable[[Any], Iterable[Any]]
) -> int:
    """Returns the tokens computed. If it is interrupted, a second run continues it."""
    tiers = engine.tiers
    assert tiers
    assert tiers.disk
    assert tiers.disk_tier
    disk, database = tiers.disk_tier, tiers.disk.database
    old = [partition for partition in tiers.partitions() if partition.space != tiers.space]
    trees = {partition: PrefixTree(tiers.labels(partition)) for partition in old}
    ends = {partition: tree.leaves() for partition, tree in trees.items()}
    resumable = {partition: tiers.keys_with_state(partition) for partition in old}
    longest = max((tokens for leaves in ends.values() for tokens in leaves.values()), default=0)
    if longest >= processor.max_model_len:
        raise InvalidValue(
            f"The folder holds a prefix of {longest} tokens. Migrate it with a --max-model-len "
            "and a KV cache as large as the server had."
        )

    def change(action: Callable[[Database, Partition], None]) -> None:
        tiers.flush()
        for partition in old:
            if disk.counts.errors or not disk.change(partial(action, database, partition)).result():
                raise InvalidValue("The folder cannot be written. Fix that, and migrate again.")

    change(drop_payloads)
    # In the order of their last use, so that they are evicted in the same order as before.
    work = [(part, key) for part in old for key in trees[part].labels if key in ends[part]]
    lost = set()
    for partition, key in progress(work):
        old_size = partition.space.block_size
        chain = trees[partition].chain(key, old_size)
        tokens = () if is_adapted(chain.root) else chain.tokens
        text = array("I", takewhile(FIRST_PICTURE_ID.__gt__, tokens))
        old_keys = chain.keys(len(text) // old_size)
        lost |= {
            (partition.realm, own)
            for own in chain.keys(len(chain.tokens) // old_size)[len(old_keys) :]
        }
        if not text:
            continue
        states = [n * old_size for n, own in enumerate(old_keys, 1) if own in resumable[partition]]
        options = RequestOptions(tenant=partition.realm, namespace=Namespace(partition.realm))
        request = processor.request(text, _ONE_TOKEN, options, root=chain.root)
        list(engine.run([request.resumable_at(states)]))
    change(remove)
    if lost:
        log.warning(
            "%d blocks are gone, since they come from a picture or an adapter, and the folder "
            "keeps neither. Each is computed again when its prompt is next sent.",
            len(lost),
        )
    if disk.counts.evicted or tiers.disk.refusals:
        log.warning("Not all of it fits --cache-dir-size now, so the least recently used is gone.")
    return engine.counts.computed
