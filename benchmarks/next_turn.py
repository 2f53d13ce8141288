"""Time the first token after an answer that the template rewrites, and a pause.

    python benchmarks/next_turn.py [MODEL]

The template starts each reply with an empty thought that it leaves out of the history, as Qwen3's
does. A server that computes next turns and one that does not take turns.
"""

import argparse
import random
import statistics
import time

import httpx2

from reprise.bench.launch import launch
from reprise.bench.workloads import words

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}"
)
ANSWER_TOKENS, PAUSE_SECONDS, ROUNDS = 500, 6, 3


def chat(url, messages, tokens):
    body = {"messages": messages, "max_tokens": tokens, "min_tokens": tokens, "seed": 0}
    reply = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    return reply.raise_for_status().json()["choices"][0]["message"]


def second_turn(url, question):
    messages = [{"role": "user", "content": question}]
    messages += chat(url, messages, ANSWER_TOKENS), {"role": "user", "content": "Why is that so?"}
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    chat(url, messages, 1)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    command, rng = (parser.parse_args().model, "--chat-template", TEMPLATE), random.Random(0)
    with launch(*command) as ahead, launch(*command, "--no-compute-next-turns") as plain:
        questions = [f"Write a long essay on these words: {words(rng, 8)}" for _ in range(ROUNDS)]
        rounds = [[second_turn(own.url, text) for own in (ahead, plain)] for text in questions]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{1000 * ours:.0f} ms against {1000 * theirs:.0f} ms: {theirs / ours:.1f} times sooner")


if __name__ == "__main__":
    main()
