"""The workloads of `reprise bench`: conversations, and how many of them run at once."""

import random
from typing import NamedTuple

# Each of these is one token in the usual vocabularies.
_WORDS = """air answer apple bank bird boat box bridge cat chair cloud coffee color dog dream earth
engine farm field fire fish floor flower food forest garden glass gold green hill horse ice iron
island key king lake letter light machine map market metal milk moon mountain music nature ocean
oil paper park plant rain river road rock salt sea ship sky snow song star stone street summer sun
table town train tree village wall wave wind window winter wood""".split()  # noqa: SIM905


class Conversation(NamedTuple):
    system: str
    questions: list[str]


class Workload(NamedTuple):
    conversations: list[Conversation]
    concurrency: int


def words(rng: random.Random, count: int) -> str:
    """About `count` tokens of random text."""
    return " ".join(rng.choices(_WORDS, k=count))


def system_prompt(rng: random.Random, prefix_tokens: int) -> Workload:
    """Sixteen questions under one system prompt, eight at once."""
    system = words(rng, prefix_tokens)
    return Workload([Conversation(system, [words(rng, 32)]) for _ in range(16)], concurrency=8)


def document_qa(rng: random.Random, prefix_tokens: int) -> Workload:
    """One reader asks four separate questions about each of two documents."""
    documents = [words(rng, prefix_tokens) for _ in range(2)]
    conversations = [Conversation(text, [words(rng, 24)]) for _ in range(4) for text in documents]
    return Workload(conversations, concurrency=1)


def multi_turn(rng: random.Random, prefix_tokens: int) -> Workload:
    """Four conversations of four turns, all at once, under one shorter system prompt."""
    system = words(rng, prefix_tokens // 4)
    chats = [Conversation(system, [words(rng, 48) for _ in range(4)]) for _ in range(4)]
    return Workload(chats, concurrency=4)


def no_reuse(rng: random.Random, prefix_tokens: int) -> Workload:
    """Eight unrelated prompts at once."""
    prompts = [Conversation(words(rng, prefix_tokens // 4), [words(rng, 32)]) for _ in range(8)]
    return Workload(prompts, concurrency=8)


_ALL = system_prompt, document_qa, multi_turn, no_reuse
WORKLOADS = {workload.__name__.replace("_", "-"): workload for workload in _ALL}
