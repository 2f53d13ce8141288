"""A fuzzer's bytes, read as choices. Random bytes alone would seldom get past a format's start."""

import copy
from io import BytesIO

ODD = [None, True, 0, -1, 1, 1.5, 2**31, 2**32, 2**64, 10**400, 1e300, float("inf"), float("nan")]
ODD += ["", " ", "\0", "\ud800", "é", "1", "{}", [], {}, [[]], [{}], [None], [""], [2**32]]
ODD += [DEEP := "to be nested once it is written"]


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self.take = BytesIO(data).read

    def below(self, limit):
        return int.from_bytes(self.take(-(-(limit - 1).bit_length() // 8))) % limit

    def pick(self, options):
        return options[self.below(len(options))]

    def spliced(self, text, fragments):
        """With a few stretches, of a string or of bytes, replaced by fragments."""
        for _ in range(self.below(8)):
            at = self.below(len(text) + 1)
            new = self.pick(fragments) * self.pick([1] * 56 + [0, 0, 0, 2, 2, 3, 200, 990])
            text = text[:at] + new + text[at + self.pick([0, 0, 1, 2, 9, 99]) :]
        return text

    def altered(self, value, spare):
        """With a few members of JSON removed, or replaced by odd values or by parts of `spare`."""
        value, parts = copy.deepcopy(value), members(spare)
        for _ in range(self.below(4)):
            holder, key = self.pick(members(value) or [({0: 0}, 0)])
            donor, name = self.pick(parts)
            kind = self.below(4)
            if kind == 3:
                del holder[key]
            elif kind == 2 and isinstance(holder, dict):
                holder[str(name)] = copy.deepcopy(donor[name])
            else:
                holder[key] = copy.deepcopy(donor[name] if kind else self.pick(ODD))
        return value


def members(value):
    """Each container within a JSON value, with each of its keys."""
    found, waiting = [], [value]
    for holder in waiting:
        if isinstance(holder, dict | list):
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            found += [(holder, key) for key in keys]
            waiting += [holder[key] for key in keys]
    return found
