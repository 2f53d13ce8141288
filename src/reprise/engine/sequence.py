"""What the scheduler knows of a request."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from reprise.cache.chain import Chain
from reprise.cache.lease import Lease, Worth


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens to compute. There is no prefill or decode phase: a sequence just owes some."""

    chain: Chain
    # The first position whose logits are still wanted. A hit can reach no further.
    unscored: int
    tenant: str = ""
    priority: int = 0
    reads_cache: bool = True
    writes_cache: bool = True
    tier_tokens: int = 0  # Those that the tiers may have: whole blocks, all reusable.
    offloaded_blocks: int = 0  # Those that have been handed to the tiers.
    resume_points: Mapping[int, Worth] = field(default_factory=dict)  # For later prompts.
    # Guesses at the next tokens, to be checked by the next step if there is room.
    draft: list[int] = field(default_factory=list)

    # The rest is the scheduler's to change.
    table: "array[int]" = field(default_factory=lambda: array("i"))
    lease: Lease | None = None  # While it runs, in a hybrid model's pool.
    computed: int = 0
    cached_tokens: int | None = None  # Fixed at the first admission.
    reach: int = 0  # How far its blocks were cached then.
    fetching: bool = False  # Admitted, but waiting for blocks from the tiers.
    arrival: int = 0
    passed_over: int = 0

    @property
    def owed(self) -> int:
        return len(self.chain.tokens) - self.computed

    @property
    def reusable(self) -> int:
        return self.unscored if self.reads_cache else 0

    @property
    def seniority(self) -> tuple[int, int]:
        """Lower goes first, and is preempted last."""
        return self.priority, self.arrival
