"""A conversation with a running server. Each turn reuses all earlier ones, replies included.

Run: pip install openai; python examples/chat.py [URL]
"""

import argparse

from openai import OpenAI

TURNS = (
    "I have tomatoes, eggs and an onion. What can I cook?",
    "How long does that take?",
    "Which herb goes well with it?",
    "And what should I drink with it?",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
client = OpenAI(base_url=f"{parser.parse_args().url}/v1", api_key="none")
model = client.models.list().data[0].id
messages = [{"role": "system", "content": "You are a friendly cook. Answer in one sentence."}]

for turn in TURNS:
    messages.append({"role": "user", "content": turn})
    reply = client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=60
    )
    answer, usage = reply.choices[0].message, reply.usage
    messages.append(answer)  # Only append, and send each reply back as it came.
    cached = usage.prompt_tokens_details.cached_tokens
    print(f"> {turn}\n{answer.content}\n[{cached} of {usage.prompt_tokens} prompt tokens cached]\n")
