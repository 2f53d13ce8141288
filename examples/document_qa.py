"""Questions about one document, with no server. The first computes it, and the rest reuse it.

Run: python examples/document_qa.py [MODEL]
"""

import argparse

from reprise import LLM, SamplingParams

DOCUMENT = """\
A visitor's guide to Gull Island

The ferry leaves Port Ansel at 9:30 in the morning and returns at 5:15 in the afternoon. The
crossing takes forty minutes. A ticket costs 14 euros, and children under six travel free.

The lighthouse was built in 1871 by the engineer Marta Lindqvist. Its tower has 112 steps. From the
top, on a clear day, you can count seven other islands.

Puffins nest on the north cliffs from April to August. To protect them, dogs are not allowed on the
island. Seals rest on the south beach all year round, mostly at low tide.

The only cafe is in the old boathouse. It is known for its rhubarb cake, and it closes at four.
"""
QUESTIONS = (
    "Who built the lighthouse?",
    "How much does a ferry ticket cost?",
    "Where do the puffins nest?",
    "What is the cafe known for?",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
llm = LLM(parser.parse_args().model)
params = SamplingParams(temperature=0, max_tokens=40)

for question in QUESTIONS:
    # What stays the same comes first, and what changes last.
    prompt = f"{DOCUMENT}\nAnswer from the guide, in one sentence. {question}"
    (result,) = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    print(f"> {question}\n{result.outputs[0].text}")
    print(f"[{result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens cached]\n")
