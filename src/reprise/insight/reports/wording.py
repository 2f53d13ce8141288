"""Putting sizes and users' text into words that are safe to show."""

import re
import unicodedata
from collections.abc import Sequence

from reprise.insight.replay.log import CacheSettings

_NOT_PLAIN = re.compile(r"[^ -~]")
_MAX_LISTED = 20


def visible(text: str, keep: str = "", marks: bool = False) -> str:
    """Escape what a terminal would obey or hide. With `marks`, combining accents too."""

    def shown(found: re.Match[str]) -> str:
        character = found[0]
        hidden = not character.isprintable() or (marks and unicodedata.combining(character))
        return ascii(character)[1:-1] if hidden and character not in keep else character

    return _NOT_PLAIN.sub(shown, text)


def size_name(tokens: int, gigabytes: float | None) -> str:
    if gigabytes is None:
        return f"{tokens:,} tokens"
    return f"{gigabytes:,.0f} GB" if gigabytes >= 100 else f"{gigabytes:.3g} GB"


def cache_name(cache: CacheSettings) -> str:
    name = "a cache that never evicts"
    if cache.blocks:
        size = size_name(cache.blocks * cache.block_size, cache.gigabytes(cache.blocks))
        name = f"a cache of {size} under {cache.eviction_policy}{', and a tier' * cache.tiered}"
    unit = "a saved state" if cache.has_states else "a token"
    unit = f"a block of {cache.block_size}" if cache.whole_blocks else unit
    return f"{name}, whose hits end at {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _MAX_LISTED:,} more" if len(numbers) > _MAX_LISTED else ""
    return ", ".join(map(str, numbers[:_MAX_LISTED])) + more
