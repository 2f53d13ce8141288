"""Not tokenizing a conversation's earlier messages again at every turn."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import pairwise

from tokenizers import AddedToken

_CAPACITY_BYTES = 32 << 20
_ENTRY_BYTES = 256


class EncodingMemo:
    """Remembers the ids of the pieces that a text falls into at its special tokens.

    A tokenizer first cuts its input at added tokens, leftmost and longest first, and then treats
    each stretch between them on its own. So a text cut just before such a token gives exactly the
    same ids piece by piece, unless the token looks at what precedes it.
    """

    def __init__(
        self, added: Iterable[AddedToken], encode: Callable[[Sequence[str]], list[list[int]]]
    ) -> None:
        # Tokens that are matched after normalisation are found in a later pass, within a stretch.
        tokens = [token for token in added if not token.normalized]
        if any(token.single_word for token in tokens):
            tokens = []
        longest_first = sorted((token.content for token in tokens), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._cuts = {t.content for t in tokens if not t.lstrip and not t.content[0].isspace()}
        self._encode = encode
        self._pieces: OrderedDict[bytes, array[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, texts: Iterable[str], scope: bytes) -> list["array[int]"]:
        """Nothing is shared between scopes, lest the time taken tell one about another."""
        pieces: dict[bytes, str] = {}
        recipes = []
        for text in texts:
            cuts = [mark.start() for mark in self._pattern.finditer(text) if mark[0] in self._cuts]
            own = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
            recipes.append([sha256(scope + piece.encode()).digest() for piece in own])
            pieces.update(zip(recipes[-1], own, strict=True))
        with self._lock:
            known = {key: self._pieces[key] for key in pieces if key in self._pieces}
        new = {key: piece for key, piece in pieces.items() if key not in known}
        for key, ids in zip(new, self._encode(list(new.values())), strict=True):
            known[key] = array("I", ids)
        self._remember(known)
        return [array("I", b"".join(map(known.__getitem__, keys))) for keys in recipes]

    def _remember(self, pieces: dict[bytes, "array[int]"]) -> None:
        with self._lock:
            for key, ids in pieces.items():
                if self._pieces.pop(key, None) is None:
                    self._bytes += _ENTRY_BYTES + 4 * len(ids)
                self._pieces[key] = ids
            while self._bytes > _CAPACITY_BYTES:
                self._bytes -= _ENTRY_BYTES + 4 * len(self._pieces.popitem(last=False)[1])
