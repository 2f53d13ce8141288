"""A made-up trace, and the command that replays one."""

import random

from tests.processes import run_reprise


def chats(count=600):
    """Conversations that go on or end by chance, under one system prompt."""
    rng, going, requests = random.Random(0), [], []
    for _ in range(count):
        ids = going.pop(rng.randrange(len(going))) if len(going) > 20 * rng.random() + 10 else [0]
        ids = ids + [rng.getrandbits(62) for _ in range(rng.randint(1, 6))]
        requests.append({"input_length": 512 * len(ids) + 100, "hash_ids": [*ids, -1]})
        if rng.random() < 0.7:
            going.append(ids)
    return requests


def simulate(*arguments):
    return run_reprise("simulate", *arguments).stdout
