"""Why one request misses, by what its tenant has sent before."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reprise.engine.request import Request
from reprise.insight.history import WINDOW, History, windows
from reprise.insight.locations import Place, locate
from reprise.text.diff import common_prefix_len
from reprise.text.tokenizer import Tokenizer

REASONS = ("first_seen", "diverged", "evicted", "not_resumable", "not_read", "last_token")
_COMPARED = 256  # Tokens after a difference. Landmarks tell of those beyond.
_LEAST_WINDOWS = 4  # Fewer are the template's own words.
_LEAST_REPEATED = 32
_BEFORE, _AFTER = 12, 20


class Diagnosis(NamedTuple):
    reason: str  # Why the hit ends where it does.
    missed: dict[str, int]  # Tokens, by reason.
    earlier: "array[int] | None" = None  # How another prompt went on from there.


class MissContext(NamedTuple):
    """Where the cached tokens end, with the text around there."""

    place: Place | None = None
    before: str | None = None
    request: str | None = None
    earlier: str | None = None


def blocks_in_tiers(request: Request, start: int) -> Iterator[tuple[int, str]]:
    """The reusable blocks that the tiers have from a token on: each one's count, and its tier."""
    chain, size = request.chain, request.chain.block_size
    for blocks in range(start // size + 1, (len(chain.tokens) - 1) // size + 1):
        tiers = (tier for tier, held in request.found.keys.items() if chain.key(blocks) in held)
        if (tier := next(tiers, None)) is None:
            return
        yield blocks, tier.name


def diagnose(request: Request, hit: int, reach: int, reads: bool, history: History) -> Diagnosis:
    """`reach` is how far the prompt is cached. A hybrid model's hit may fall short of that."""
    if not reads:
        return Diagnosis("not_read", {"not_read": len(request.chain.tokens)})
    beyond = _diagnose_uncached(request, max(hit, reach), history)
    if (short := reach - hit) <= 0:
        return beyond
    # A few tokens are lost wherever prompts part, and must not hide why they part.
    matters = short >= min(request.chain.block_size, sum(beyond.missed.values()))
    reason = "not_resumable" if matters else beyond.reason
    return Diagnosis(reason, {"not_resumable": short, **beyond.missed}, beyond.earlier)


def _diagnose_uncached(request: Request, hit: int, history: History) -> Diagnosis:
    root, tokens = request.chain.root, request.chain.tokens
    seen = history.recall(root, tokens)
    known = max(hit, min(seen.matched, len(tokens) - 1))
    rest, earlier = len(tokens) - known, None
    if seen.matched == len(tokens) or (rest == 1 and hit > seen.matched):
        reason = "last_token"
    else:
        if seen.matched == known:
            # Many prompts may part here. The one to show is that which has the missed text.
            sources = (run for run in map(history.tokens, seen.sources) if len(run) > known)
            source = next((run for run in sources if run[:known] == tokens[:known]), None)
            earlier = history.continuation(root, tokens[:known], _COMPARED if known else 0)
            earlier = source[known : known + _COMPARED] if source else earlier
        alike = _alike(tokens[known : known + _COMPARED], earlier) if earlier else 0
        repeated = max(alike, seen.repeated if seen.repeated >= _LEAST_REPEATED else 0)
        reason = "diverged" if 4 * repeated >= rest and hit <= seen.matched else "first_seen"
        if reason == "diverged" and not (known or earlier):
            earlier = history.continuation(root, (), _AFTER)
    if known > hit:
        return Diagnosis("evicted", {"evicted": known - hit, reason: rest})
    return Diagnosis(reason, {reason: rest}, earlier or None)


def miss_context(
    request: Request, hit: int, diagnosis: Diagnosis, tokenizer: Tokenizer | None
) -> MissContext:
    """Only the missed tokens are decoded, so the time that it takes is nothing beside theirs."""
    if tokenizer is None or diagnosis.reason in ("not_read", "last_token"):
        return MissContext()
    tokens, prompt, raw_request = request.chain.tokens, request.prompt, request.options.raw_request
    hit += diagnosis.missed.get("not_resumable", 0)
    lead = tokens[max(0, hit - _BEFORE) : hit]

    def after(following: Sequence[int]) -> str:
        return tokenizer.decode([*lead, *following])

    own, other = after(tokens[hit : hit + _AFTER]), after((diagnosis.earlier or ())[:_AFTER])
    same = common_prefix_len(own, other)
    place = None
    if raw_request and prompt:
        offset = len(prompt) - len(after(tokens[hit:])) + same
        place = locate(raw_request.body, prompt, max(0, offset))
    return MissContext(place, own[:same], own[same:], other[same:] if diagnosis.earlier else None)


def _alike(own: "array[int]", earlier: "array[int]") -> int:
    shared = int(np.isin(windows(own), windows(earlier)).sum())
    return shared + WINDOW - 1 if shared >= _LEAST_WINDOWS else 0
