"""Putting sizes and users' text into words that are safe to show."""

import re
import unicodedata
from collections.abc import Sequence

from reprise.insight.replay.log import CacheSettings

_NOT_PLAIN = re.compile(r"[^ -~]")
_LISTED = 20
_NAMES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def visible(text: str, keep: str = "", marks: bool = False) -> str:
    """Escape what a terminal would obey or hide. With `marks`, combining accents too."""

    def shown(found: re.Match[str]) -> str:
        character = found[0]
        hidden = not character.isprintable() or (marks and unicodedata.combining(character))
        if not hidden or character in keep:
            return character
        return _NAMES.get(character) or ascii(character)[1:-1]

    return _NOT_PLAIN.sub(shown, text)


def size_name(tokens: int, gigabytes: float | None) -> str:
    if gigabytes is None:
        return f"{tokens:,} tokens"
    return f"{gigabytes:,.0f} GB" if gigabytes >= 100 else f"{gigabytes:.3g} GB"


def cache_name(cache: CacheSettings) -> str:
    name = "a cache that never evicts"
    if cache.blocks:
        tokens = cache.blocks * cache.block_size
        size = size_name(tokens, cache.token_bytes and tokens * cache.token_bytes / 1e9)
        name = f"a cache of {size} under {cache.eviction_policy}{', and a tier' * cache.tiered}"
    unit = "a saved state" if cache.has_states else "a token"
    unit = f"a block of {cache.block_size}" if cache.whole_blocks else unit
    return f"{name}, whose hits end at {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _LISTED:,} more" if len(numbers) > _LISTED else ""
    return ", ".join(map(str, numbers[:_LISTED])) + more
