"""What soak.py sends: every protocol and option, some of it wrong, and an operator's chores."""

import json
import random
from typing import NamedTuple

KEYS = ("key-a", "key-b", "key-c")
WORDS = "the a red old city river ship saw took gave north stone of and to bread , . 7 é 世界"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer"}},
    "required": ["city"],
}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.8, "top_p": 0.9},
    {"repetition_penalty": 1.2, "top_k": 20},
    {"stop": ["e ", "."], "min_tokens": 2},
    {"temperature": 0, "allowed_token_ids": [300, 301], "ignore_eos": True},  # Easy to guess.
    {"skip_reading_prefix_cache": True},
    {"skip_writing_prefix_cache": True},
    {"truncate_prompt_tokens": 100},
]
MISTAKES = [
    {"temperature": -1},
    {"model": "another"},
    {"cache_salt": "a/b"},
    {"allowed_token_ids": [2**31]},
    {"structured_outputs": {"regex": "("}},
    {"structured_outputs": {"regex": "[ac]{9}[xy]"}, "allowed_token_ids": [81]},  # Fails midway.
    dict.fromkeys(("prompt", "input", "messages"), "far too long " * 2000),
]


class Call(NamedTuple):
    key: str
    path: str
    body: bytes | None
    name: str | None = None  # If it asks for an answer. The request log has it as `user`.
    patience: float | None = None  # The seconds after which the client hangs up,
    events: int | None = None  # or the events.


class Conversation(NamedTuple):
    key: str
    salt: str | None
    system: str
    turns: tuple[str, ...]


class Traffic:
    def __init__(self, seed):
        self._draw = random.Random(seed)
        self._documents = [self._text(self._draw.randint(40, 220)) for _ in range(5)]
        self._conversations = []
        self._asked = {}  # Conversations, by the name of the call.
        self._ids = dict.fromkeys(KEYS, ("none",))
        self._count = 0

    def call(self):
        return self._chore() if self._draw.random() < 0.15 else self._request()

    def learn(self, call, reply):
        """A whole reply, so that later calls can go on from it."""
        if call.path == "/v1/cache" and reply:
            self._ids[call.key] = [prefix["id"] for prefix in reply["prefixes"]] or ["none"]
        elif call.path == "/v1/cache/pin" and reply.get("id"):
            self._ids[call.key] = [reply["id"]]
        asked = self._asked.pop(call.name, None)
        if asked and "choices" in reply and len(asked.turns) < 5:
            turns = (*asked.turns, reply["choices"][0]["message"]["content"] or "?")
            self._conversations = [*self._conversations[-11:], asked._replace(turns=turns)]

    def _text(self, words):
        return " ".join(self._draw.choices(WORDS.split(), k=words))

    def _conversation(self):
        draw = self._draw
        if self._conversations and draw.random() < 0.4:
            start = draw.choice(self._conversations)
        else:
            document = draw.choice(self._documents)
            if draw.random() < 0.3:
                document = document[: draw.randrange(len(document))] + self._text(40)
            start = Conversation(draw.choice(KEYS), draw.choice([None] * 5 + ["x"]), document, ())
        return start._replace(turns=(*start.turns, self._text(draw.choice([1, 1, 8, 25]))))

    def _request(self):
        draw, asked = self._draw, self._conversation()
        self._count += 1
        name, path = str(self._count), draw.choice([CHAT, CHAT, COMPLETIONS, MESSAGES, RESPONSES])
        body = self._body(path, asked) | draw.choice(OPTIONS[:3] * 2 + OPTIONS)
        body |= {"user": name, "seed": self._count, "priority": draw.randint(0, 2)}
        body |= {"stream": draw.random() < 0.5, "cache_salt": asked.salt}
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        elif path == CHAT:
            self._asked[name] = asked
        luck = draw.random()
        encoded = json.dumps(body | (draw.choice(MISTAKES) if luck < 0.06 else {})).encode()
        call = Call(asked.key, path, encoded[:-9] if luck < 0.01 else encoded, name)
        if luck > 0.9:
            return call._replace(patience=draw.choice([0.002, 0.02, 0.2]))
        return call._replace(events=draw.randint(1, 6)) if luck > 0.8 else call

    def _body(self, path, asked):
        draw, tokens = self._draw, self._draw.choice([1, 8, 16, 48])
        turns = [
            {"role": "assistant" if number % 2 else "user", "content": text}
            for number, text in enumerate(asked.turns)
        ]
        if path == RESPONSES:
            return {"instructions": asked.system, "input": turns, "max_output_tokens": tokens}
        if path == MESSAGES:
            marked = [
                {"type": "text", "text": asked.system, "cache_control": {"type": "ephemeral"}}
            ]
            system = draw.choice([asked.system, marked])
            return {"system": system, "messages": turns, "max_tokens": tokens}
        if path == COMPLETIONS:
            prompt = asked.system + "".join(asked.turns)
            scored = {"prompt": prompt[:200], "echo": True}
            extra = draw.choice([{}, {}, {"n": 2}, {"prompt": [prompt, asked.system]}, scored])
            return {"prompt": prompt, "max_tokens": tokens, "logprobs": 2} | extra
        tool = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
        extras = [
            {"n": 3},
            {"logprobs": True, "top_logprobs": 2},
            {"tools": [tool], "tool_choice": "required"},
            {"structured_outputs": {"json": SCHEMA}},
            {"prompt_cache_retention": "24h"},
        ]
        messages = [{"role": "system", "content": asked.system}, *turns]
        return {"messages": messages, "max_tokens": tokens} | draw.choice([{}] * 3 + extras)

    def _chore(self):
        draw = self._draw
        key, prefix = draw.choice(KEYS), {"system": draw.choice(self._documents)}
        chosen = {"id": draw.choice(self._ids[key])}
        chores = [
            ("/v1/cache/warm", prefix),
            ("/v1/cache/pin", prefix | {"ttl": draw.choice([1, 600])}),
            ("/v1/cache/unpin", chosen),
            ("/v1/cache/drop", chosen),
            ("/v1/cache/explain", {"prompt": prefix["system"]}),
            ("/v1/cache", None),
            ("/dashboard/data", {}),
        ]
        resets = [(f"/reset_prefix_cache?reset_running_requests={force}", {}) for force in (0, 1)]
        path, body = draw.choice(chores * 3 + resets)
        return Call(key, path, None if body is None else json.dumps(body).encode())
