"""Recomputing what a cache folder holds in another arithmetic."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from reprise.cache.forest import Forest
from reprise.engine.engine import Engine
from reprise.engine.intake import Intake
from reprise.engine.request import Terms
from reprise.errors import InvalidValue
from reprise.sampling_params import SamplingParams
from reprise.tiers.catalog import remove

_ONE_TOKEN = SamplingParams(max_tokens=1, detokenize=False)


def migrate(intake: Intake, engine: Engine, progress: Callable[[Any], Iterable[Any]]) -> int:
    """Returns the tokens computed. Old entries go only once the new ones are written."""
    tiers = engine.tiers
    assert tiers
    assert tiers.disk
    tier = next(iter(tiers))
    for shelf in [shelf for shelf in tiers.shelves() if shelf.space != tiers.space]:
        forest, terms = Forest(tiers.labels(shelf)), Terms(tenant=shelf.realm, realm=shelf.realm)
        leaves = forest.leaves()
        if max(leaves.values(), default=0) > intake.max_model_len:
            raise InvalidValue(
                f"The folder holds a prefix of {max(leaves.values())} tokens. Migrate it with a "
                "--max-model-len and a KV cache as large as the server had."
            )
        # In the order of their last use, so that they are evicted in the same order as before.
        for key in progress([key for key in forest.labels if key in leaves]):
            chain = forest.chain(key, engine.config.block_size)
            request = intake.request([0], _ONE_TOKEN, terms)
            result = replace(request.result, prompt_token_ids=chain.tokens.tolist())
            found = tiers.find(shelf.realm, chain)
            list(engine.run([replace(request, chain=chain, found=found, result=result)]))
        for pin in tiers.pins():
            engine.keeper.pin(pin)
        tiers.flush()
        if (
            tier.counts.errors
            or not tier.change(partial(remove, tiers.disk.database, shelf)).result()
        ):
            raise InvalidValue("The folder cannot be written, so the old entries stay. Mend that.")
    return engine.counts.computed
