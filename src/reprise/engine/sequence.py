"""What the scheduler knows of a request."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from reprise.cache.sequence import BaseSequence


@dataclass(eq=False, slots=True)
class Sequence(BaseSequence):
    """Tokens to compute. There is no prefill or decode phase: some tokens are simply pending."""

    logits_from: int  # The first position whose logits are still wanted. A hit must end there.
    _: KW_ONLY
    priority: int = 0
    adapter: str | None = None  # Its digest.
    reads_cache: bool = True
    scores_prompt: bool = False  # If so, `logits_from` moves on as earlier scores become known.
    tier_tokens: int = 0  # Those that the tiers may have: whole blocks, all reusable.
    lookup_cost: int = 0  # Until the tiers say: the tokens that could be computed meanwhile.
    offloaded_blocks: int = 0  # Those that have been handed to the tiers.
    draft: list[int] = field(default_factory=list)  # For the next step to check, if it has room.
    # With pictures: how far it can be computed from a position on, with the features at hand.
    fed_until: Callable[[int], int] | None = None

    # The rest is the scheduler's to change.
    cached_tokens: int | None = None  # Fixed at the first admission.
    cached_length: int = 0  # That of its hit. See `Hit`.
    fetching: bool = False  # Admitted, but waiting for blocks from the tiers.
    is_rewound: bool = False  # Whether it must compute the right part of its last draft again.
    arrival: int = 0
    preemptions: int = 0
    times_overtaken: int = 0

    @property
    def reusable(self) -> int:
        return self.logits_from if self.reads_cache else 0

    def awaits_lookup(self, hit: int) -> bool:
        """Whether the tiers have yet to answer, and could add enough to a hit to be worth it."""
        return 0 < self.lookup_cost <= self.reusable - self.reusable % self.chain.block_size - hit

    def reusable_after(self, other: "Sequence") -> int:
        """How far it may hit once another prompt has been computed."""
        if not (self.scores_prompt and other.scores_prompt and self.reads_cache):
            return self.reusable
        # The logits at the last common token must score a different one.
        return max(self.reusable, self.chain.common(other.chain, len(self.chain.tokens)) - 1)

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest is admitted first, and preempted last."""
        return self.priority, self.arrival
