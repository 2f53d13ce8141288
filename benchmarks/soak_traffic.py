"""What soak.py sends: every protocol and option, bad requests, and calls to the cache API."""

import base64
import io
import json
import random
from typing import NamedTuple

from PIL import Image

KEYS = ("key-a", "key-b", "key-c")
ADAPTERS = ("adapter-a", "adapter-b")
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
    {"temperature": 0, "allowed_token_ids": [300, 301], "ignore_eos": True},  # Drafts match.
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
    name: str | None = None  # Only generation requests have one. The request log has it as `user`.
    timeout: float | None = None  # The client hangs up after so many seconds,
    events: int | None = None  # or after so many events.
    # A stored response that it continues: its id in the server, and in the reference.
    continues: tuple[str, str] | None = None

    def for_reference(self):
        ours, theirs = (own.encode() for own in self.continues or ("", ""))
        return self._replace(body=self.body.replace(ours, theirs), timeout=None, events=None)


class Conversation(NamedTuple):
    key: str
    salt: str | None
    system: str
    turns: tuple[str, ...]
    adapter: str | None
    picture: str | None


def picture(rng):
    """A model that reads no pictures gets a note in its place."""
    Image.frombytes("RGB", (40, 30), rng.randbytes(3600)).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Traffic:
    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._documents = [self._text(self._rng.randint(40, 220)) for _ in range(5)]
        self._pictures = [picture(self._rng) for _ in range(3)]
        self._conversations = []
        self.stored = []  # Responses, as their key and their two ids.
        self._pending = {}  # Conversations, by the name of the call.
        self._ids = dict.fromkeys(KEYS, ("none",))
        self._count = 0

    def call(self):
        return self._admin_call() if self._rng.random() < 0.15 else self._request()

    def remember(self, call, reply):
        """Keep what later calls build on: a conversation's reply, or the ids of prefixes."""
        if call.path == "/v1/cache" and reply:
            self._ids[call.key] = [prefix["id"] for prefix in reply["prefixes"]] or ["none"]
        elif call.path == "/v1/cache/pin" and reply.get("id"):
            self._ids[call.key] = [reply["id"]]
        conversation = self._pending.pop(call.name, None)
        if conversation and "choices" in reply and len(conversation.turns) < 5:
            turns = (*conversation.turns, reply["choices"][0]["message"]["content"] or "?")
            self._conversations = [*self._conversations[-11:], conversation._replace(turns=turns)]

    def remember_response(self, call, *replies):
        if call.path == RESPONSES and all("id" in reply for reply in replies):
            self.stored = [*self.stored[-5:], (call.key, tuple(own["id"] for own in replies))]

    def _text(self, words):
        return " ".join(self._rng.choices(WORDS.split(), k=words))

    def _conversation(self):
        rng = self._rng
        if self._conversations and rng.random() < 0.4:
            start = rng.choice(self._conversations)
        else:
            document = rng.choice(self._documents)
            if rng.random() < 0.3:
                document = document[: rng.randrange(len(document))] + self._text(40)
            salt, adapter = rng.choice([None] * 5 + ["x"]), rng.choice([None] * 6 + [*ADAPTERS])
            shown = rng.choice([None] * 6 + self._pictures)
            start = Conversation(rng.choice(KEYS), salt, document, (), adapter, shown)
        return start._replace(turns=(*start.turns, self._text(rng.choice([1, 1, 8, 25]))))

    def _request(self):
        rng, conversation = self._rng, self._conversation()
        self._count += 1
        name, path = str(self._count), rng.choice([CHAT, CHAT, COMPLETIONS, MESSAGES, RESPONSES])
        body = self._body(path, conversation) | rng.choice(OPTIONS[:3] * 2 + OPTIONS)
        body |= {"user": name, "seed": self._count, "priority": rng.randint(0, 2)}
        body |= {"stream": rng.random() < 0.5, "cache_salt": conversation.salt}
        body |= {"model": conversation.adapter} if conversation.adapter else {}
        key, continues = conversation.key, None
        if path == RESPONSES and self.stored and rng.random() < 0.4:
            key, continues = rng.choice(self.stored)
            body |= {"previous_response_id": continues[0], "input": conversation.turns[-1]}
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        elif path == CHAT:
            self._pending[name] = conversation
        chance = rng.random()
        encoded = json.dumps(body | (rng.choice(MISTAKES) if chance < 0.06 else {})).encode()
        call = Call(
            key, path, encoded[:-9] if chance < 0.01 else encoded, name, continues=continues
        )
        if chance > 0.9:
            return call._replace(timeout=rng.choice([0.002, 0.02, 0.2]))
        return call._replace(events=rng.randint(1, 6)) if chance > 0.8 else call

    def _body(self, path, conversation):
        rng, tokens = self._rng, self._rng.choice([1, 8, 16, 48])
        turns = [
            {"role": "assistant" if number % 2 else "user", "content": text}
            for number, text in enumerate(conversation.turns)
        ]
        if path == RESPONSES:
            return {
                "instructions": conversation.system,
                "input": turns,
                "max_output_tokens": tokens,
            }
        if path == MESSAGES:
            marked = [
                {
                    "type": "text",
                    "text": conversation.system,
                    "cache_control": {"type": "ephemeral"},
                }
            ]
            system = rng.choice([conversation.system, marked])
            return {"system": system, "messages": turns, "max_tokens": tokens}
        if path == COMPLETIONS:
            prompt = conversation.system + "".join(conversation.turns)
            scored = {"prompt": prompt[:200], "echo": True}
            extra = rng.choice(
                [{}, {}, {"n": 2}, {"prompt": [prompt, conversation.system]}, scored]
            )
            return {"prompt": prompt, "max_tokens": tokens, "logprobs": 2} | extra
        tool = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
        extras = [
            {"n": 3},
            {"logprobs": True, "top_logprobs": 2},
            {"tools": [tool], "tool_choice": "required"},
            {"structured_outputs": {"json": SCHEMA}},
            {"prompt_cache_retention": "24h"},
        ]
        if conversation.picture:
            shown = {"type": "image_url", "image_url": {"url": conversation.picture}}
            turns[0]["content"] = [shown, {"type": "text", "text": turns[0]["content"]}]
        messages = [{"role": "system", "content": conversation.system}, *turns]
        return {"messages": messages, "max_tokens": tokens} | rng.choice([{}] * 3 + extras)

    def _admin_call(self):
        rng = self._rng
        key, prefix = rng.choice(KEYS), {"system": rng.choice(self._documents)}
        chosen = {"id": rng.choice(self._ids[key])}
        calls = [
            ("/v1/cache/warm", prefix),
            ("/v1/cache/pin", prefix | {"ttl": rng.choice([1, 600])}),
            ("/v1/cache/unpin", chosen),
            ("/v1/cache/drop", chosen),
            ("/v1/cache/explain", {"prompt": prefix["system"]}),
            ("/v1/cache", None),
            ("/dashboard/data", {}),
        ]
        resets = [(f"/reset_prefix_cache?reset_running_requests={force}", {}) for force in (0, 1)]
        path, body = rng.choice(calls * 3 + resets)
        return Call(key, path, None if body is None else json.dumps(body).encode())
