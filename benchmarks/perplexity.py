"""Compare the arithmetics on a text of your choice.

    python benchmarks/perplexity.py TEXT_FILE [MODEL]

Prints each one's perplexity, and its mean absolute logprob error against the first. The text is cut
into windows, and the second half of each is scored, as in `llama-perplexity -c 512 --chunks 8`.
"""

import argparse
from pathlib import Path

import numpy as np

from reprise import LLM, SamplingParams
from reprise.models.hub import open_model

KV8 = {"8-bit KV": {"kv_cache_dtype": "fp8"}}
FOR_QUANTIZED = {"default": {}, **KV8}
FOR_OTHERS = {
    "float32": {"dtype": "float32"},
    "16-bit": {},
    "int8": {"quantization": "int8"},
    **KV8,
}
WINDOW = 512


def logprobs(model, text, windows, options):
    llm = LLM(model, **options)
    tokens = llm.get_tokenizer().encode(text)[: windows * WINDOW]
    prompts = [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    return np.array(
        [
            result.prompt_logprobs[at][result.prompt_token_ids[at]].logprob
            for result in llm.generate(prompts, params, use_tqdm=False)
            for at in range(WINDOW // 2 + 1, len(result.prompt_token_ids))
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8-sig")
    exact = None
    is_quantized = open_model(arguments.model).spec().quantization
    for name, options in (FOR_QUANTIZED if is_quantized else FOR_OTHERS).items():
        scores = logprobs(arguments.model, text, arguments.windows, options)
        exact = scores if exact is None else exact
        error = np.abs(scores - exact).mean()
        print(f"{name:8} perplexity {np.exp(-scores.mean()):8.4f}   logprob error {error:.5f}")


if __name__ == "__main__":
    main()
