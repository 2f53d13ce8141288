"""A real server, with the official client."""

import time
from contextlib import contextmanager

import anthropic
import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import fork_server

GREEDY = {"temperature": 0, "max_tokens": 8}
# The tokens from id 3 on, in the `marked` model.
MARKS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
THINKS_BRIEFLY = {
    "chat_template_kwargs": {"enable_thinking": True},
    "logit_bias": {3 + MARKS.index("</think>"): 9},
    "temperature": 1,
    "seed": 1,
}


class Server:
    def __init__(self, launched, key="none"):
        self.launched, self.url = launched, launched.url
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=120)

    def complete(self, prompt, stream=False, **body):
        body = GREEDY | {"logprobs": 2, "ignore_eos": True, "return_token_ids": True} | body
        return self.client.completions.create(model="", prompt=prompt, **_options(stream, body))

    def chat(self, messages, stream=False, **body):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        options = _options(stream, GREEDY | body)
        return self.client.chat.completions.create(model="", messages=messages, **options)

    def text(self, tokens):
        return self.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    def reset(self, **query):
        return self.http.post("/reset_prefix_cache", params=query).json()["success"]

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name):
        return sum(sample.value for sample in self.samples() if sample.name == f"vllm:{name}")


def _options(stream, body):
    if stream:
        body = {"stream_options": {"include_usage": True}} | body
    return {"stream": stream, "extra_body": body}


@contextmanager
def serving(model, *flags, start=fork_server):
    """`start` may be `reprise.bench.launch.launch`, for a process that is not forked."""
    with start(str(model), *flags) as launched:
        yield Server(launched)


def text_before_failing(server):
    """Of an answer whose fifth token cannot be drawn."""
    [a], text = server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"], []
    body = {"allowed_token_ids": [a], "structured_outputs": {"regex": "[ac]{4}[xy]"}}
    chunks = server.complete([a] * 30, stream=True, ignore_eos=False, **body)
    with pytest.raises(openai.APIError, match="rules out every token"):
        text.extend(chunk.choices[0].text for chunk in chunks)
    return "".join(text)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


def explain(server, body):
    response = server.http.post("/v1/cache/explain", json=body)
    assert response.status_code == 200, response.text
    answer = response.json()
    assert (
        answer["cached_tokens"] + sum(answer["missed_tokens"].values()) == answer["prompt_tokens"]
    )
    return answer


def missed(server):
    samples = [s for s in server.samples() if s.name == "reprise:missed_tokens_total"]
    return {sample.labels["reason"]: sample.value for sample in samples}
