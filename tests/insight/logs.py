"""Logs with planted causes. Each maker can also give its log as the advice would mend it."""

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


def applications():
    return [chat(prose(f"system {n % 4}", 200), question(n)) for n in range(REQUESTS)]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)
