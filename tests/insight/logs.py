"""Logs with planted causes. Each maker can also give its log as the advice would fix it."""

import json
import random
import unicodedata
import uuid

from reprise.bench.workloads import words

REQUESTS = 24
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Looks up the {name} of a customer, and returns it as text. " * 3,
            "parameters": {"type": "object", "properties": {"id": {"type": "string"}}},
        },
    }
    for name in ("address", "balance", "history", "orders", "status")
]


def prose(seed, length):
    draw = random.Random(seed)
    sentences = (words(draw, 10).capitalize() for _ in range(length // 10))
    return ". ".join(sentences) + "."


POLICY = "\n".join(prose(f"policy {n}", 50) for n in range(6))
PASSAGES = sorted(prose(f"passage {n}", 60) for n in range(5))


def chat(system, *turns, **fields):
    roles = ["system", *["user", "assistant"] * len(turns)]
    messages = [{"role": r, "content": c} for r, c in zip(roles, (system, *turns), strict=False)]
    return {"messages": messages, **fields}


def question(number):
    return prose(f"question {number}", 20)


def each(make):
    return lambda fixed=False: [make(n, fixed) for n in range(REQUESTS)]


@each
def timestamp(n, fixed):
    now = f"It is 09:{n:02}:{7 * n % 60:02}."
    return chat(POLICY, f"{question(n)}\n{now}") if fixed else chat(f"{now}\n{POLICY}", question(n))


@each
def request_id(n, fixed):
    own = f"Trace {uuid.UUID(int=random.Random(n).getrandbits(128))}"
    start, rest = POLICY.split("\n", 1)
    if fixed:
        return chat(POLICY, f"{question(n)}\n{own}")
    return chat(f"{start}\n{own}\n{rest}", question(n))


@each
def question_first(n, fixed):
    parts = [POLICY, question(n)] if fixed else [question(n), POLICY]
    return {"prompt": "\n".join(parts)}


@each
def shuffled_tools(n, fixed):
    return chat(POLICY, question(n), tools=TOOLS if fixed else random.Random(n).sample(TOOLS, 5))


@each
def shuffled_keys(n, fixed):
    items = [(f"fact_{number}", passage) for number, passage in enumerate(PASSAGES)]
    facts = json.dumps(dict(random.Random(n).sample(items, 5)), sort_keys=fixed)
    return chat(f"Facts: {facts}\n{POLICY}", question(n))


@each
def shuffled_passages(n, fixed):
    passages = PASSAGES if fixed else random.Random(n).sample(PASSAGES, 5)
    return chat("Answer from the passages.", "\n\n".join([*passages, question(n)]))


@each
def shuffled_items(n, fixed):
    items = [{"id": number, "text": passage} for number, passage in enumerate(PASSAGES)]
    listed = json.dumps(items if fixed else random.Random(n).sample(items, 5))
    return chat("Answer from the passages.", f"{listed}\n\n{question(n)}")


@each
def shuffled_sources(n, fixed):
    sources = [f"(file{number}.md): {passage}" for number, passage in enumerate(PASSAGES)]
    sources = sources if fixed else random.Random(n).sample(sources, 5)
    lines = [f"Source {rank} {source}" for rank, source in enumerate(sources, start=1)]
    return chat("Answer from the sources.", "\n".join([*lines, question(n)]))


@each
def shuffled_examples(n, fixed):
    passages = PASSAGES if fixed else random.Random(n).sample(PASSAGES, 5)
    turns = [text for passage in passages for text in (passage, passage.split()[0])]
    return chat("Name the first word.", *turns, question(n))


@each
def context_first_in_two_applications(n, fixed):
    parts = [prose(f"context {n}", 150), prose(f"instructions {n % 2}", 150)]
    return {"prompt": "\n".join(reversed(parts) if fixed else parts)}


@each
def rubric_last(n, fixed):
    case = [prose(f"asked {n}", 100), f"And here is our answer to that: {prose(f'said {n}', 100)}"]
    return {"prompt": "\n".join([POLICY, *case] if fixed else [*case, POLICY])}


def dated_conversations(fixed=False):
    bodies = []
    for turn in range(6):
        for user in range(3):
            turns = [prose(f"{user} {n}", 60) for n in range(2 * turn + 1)]
            times = [f"It is 09:{user}{n}:00." for n in range(turn + 1)]
            if fixed:
                turns[::2] = map("\n".join, zip(turns[::2], times, strict=True))
            bodies.append(chat(POLICY if fixed else f"{times[-1]}\n{POLICY}", *turns))
    return bodies


@each
def line_ends(n, fixed):
    return chat(POLICY if fixed or n % 2 else POLICY.replace("\n", "\r\n"), question(n))


@each
def unicode_forms(n, fixed):
    form = "NFC" if fixed or n % 2 else "NFD"
    return chat(unicodedata.normalize(form, f"Café rules. {POLICY}"), question(n))


@each
def fresh_salts(n, fixed):
    return chat(POLICY, question(n), cache_salt="ours" if fixed else f"secret-{n}")


def conversations(window=None):
    bodies = []
    for turn in range(8):
        for user in range(3):
            turns = [prose(f"{user} {n}", 60) for n in range(2 * turn + 1)]
            bodies.append(chat(POLICY, *turns[-(window or 0) :]))
    return bodies


def sliding_window(fixed=False):
    return conversations(None if fixed else 7)


def new_questions():
    return [chat(POLICY, question(n), tools=TOOLS) for n in range(REQUESTS)]


def unrelated():
    return [chat("Be brief.", prose(n, 200)) for n in range(REQUESTS)]


def documents():
    return [chat(POLICY, f"{PASSAGES[n % 5]}\n\n{question(n)}") for n in range(REQUESTS)]


def sorted_retrievals():
    corpus = [prose(f"corpus {n}", 60) for n in range(10)]
    found = (sorted(random.Random(n).sample(corpus, 4)) for n in range(60))
    return [chat(POLICY, "\n\n".join([*own, question(n)])) for n, own in enumerate(found)]


def applications():
    return [chat(prose(f"system {n % 4}", 200), question(n)) for n in range(REQUESTS)]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
