"""Telling the operator, once, of each kind of thing in a request that has no effect."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


def left_out(what: str, name: object) -> None:
    """As in `left_out("A tool of type", "web_search")`. A client resends it with every turn."""
    notice(f"{what} {name!r:.60} is not supported, and is left out.")


@lru_cache(maxsize=1024)
def notice(message: str) -> None:
    log.warning("%s This is logged only once.", message)
