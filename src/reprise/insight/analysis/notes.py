"""What a reader of a report must know before trusting its figures."""

from collections import Counter
from collections.abc import Iterator

from reprise.insight.replay.log import LogReplay


def notes_on(replay: LogReplay, models: Counter[str], context: int) -> Iterator[str]:
    requests, counts = len(replay.log), replay.counts
    if unanswered := requests - counts["answered"]:
        which = "its" if unanswered == requests else f"{unanswered:,} requests'"
        yield f"The log lacks {which} replies, so their reuse is not counted."
    if len(models) > 1:
        names = ", ".join(name for name, _ in models.most_common(3))
        yield (
            f"The log names {len(models):,} models ({names}), and is replayed as if they were one. "
            "Different models share no cache."
        )
    if too_long := sum(prompt >= context for prompt in replay.prompt):
        yield f"{too_long:,} prompts are too long for a context of {context:,}, but are counted."
    yield from _hybrid_notes(replay)
    if counts["other_length"]:
        yield (
            f"{counts['other_length']:,} prompts have another length than the server logged. Give "
            "the server's --model and --chat-template."
        )
    if counts["reported"]:
        yield (
            f"The replay has the server's own cached_tokens for {counts['agreed']:,} of "
            f"{counts['reported']:,} requests."
        )


def _hybrid_notes(replay: LogReplay) -> Iterator[str]:
    cache = replay.cache
    if not cache.layout or cache.layout.resumes_anywhere:
        return
    if not cache.boundaries:
        yield "With --whole-blocks, the model is replayed as if a hit could end after any block."
    elif cache.has_states:
        if lost := sum(replay.seen) - sum(replay.resumable):
            yield (
                f"{lost:,} tokens miss in a cache of any size, though they were computed before: "
                "no recurrent state had been saved where their prompts part."
            )
        factor = f"{replay.memory_factor:.1f}"
        yield (
            f"The cache sizes leave out the recurrent states, which make the cache about {factor} "
            "times as large. The block sizes ignore where states are saved."
        )
    else:
        yield "The cache sizes count every block with its sliding window, so less may be enough."
