"""The workloads. Each is some conversations, and how many of them go on at once."""

import random
from collections.abc import Callable
from dataclasses import dataclass

# Each of these is one token in the usual vocabularies.
_WORDS = """air answer apple bank bird boat box bridge cat chair cloud coffee color dog dream earth
engine farm field fire fish floor flower food forest garden glass gold green hill horse ice iron
island key king lake letter light machine map market metal milk moon mountain music nature ocean
oil paper park plant rain river road rock salt sea ship sky snow song star stone street summer sun
table town train tree village wall wave wind window winter wood""".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Conversation:
    system: str
    questions: list[str]


@dataclass(frozen=True, slots=True)
class Workload:
    conversations: list[Conversation]
    at_once: int


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def system_prompt(rng: random.Random, prefix_tokens: int) -> Workload:
    """Sixteen questions under one system prompt, eight at once."""
    system = words(rng, prefix_tokens)
    return Workload([Conversation(system, [words(rng, 32)]) for _ in range(16)], at_once=8)


def document_qa(rng: random.Random, prefix_tokens: int) -> Workload:
    """One reader asks four separate questions about each of two documents."""
    documents = [words(rng, prefix_tokens) for _ in range(2)]
    asked = [Conversation(text, [words(rng, 24)]) for _ in range(4) for text in documents]
    return Workload(asked, at_once=1)


def multi_turn(rng: random.Random, prefix_tokens: int) -> Workload:
    """Four conversations of four turns, all at once, under one shorter system prompt."""
    system = words(rng, prefix_tokens // 4)
    chats = [Conversation(system, [words(rng, 48) for _ in range(4)]) for _ in range(4)]
    return Workload(chats, at_once=4)


def no_reuse(rng: random.Random, prefix_tokens: int) -> Workload:
    """Eight unrelated prompts at once."""
    prompts = [Conversation(words(rng, prefix_tokens // 4), [words(rng, 32)]) for _ in range(8)]
    return Workload(prompts, at_once=8)


WORKLOADS: dict[str, Callable[[random.Random, int], Workload]] = {
    workload.__name__.replace("_", "-"): workload
    for workload in (system_prompt, document_qa, multi_turn, no_reuse)
}
