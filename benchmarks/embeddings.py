"""Race Reprise, sentence-transformers and ONNX Runtime at embedding passages, taking turns.

    pip install onnxruntime
    python benchmarks/embeddings.py [--passages 1000] [--rounds 3]

The passages are runs of sentences from Python's own reference, of 10 to 190 words, new in each
round. Each engine starts from their text, and has every core. The rivals compute in float32, and
sort the passages by length so that their batches need little padding.
"""

import argparse
import random
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from reprise import LLM

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WORDS = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]


def passages(rng, count):
    starts = (rng.randrange(len(WORDS) - 200) for _ in range(count))
    return [" ".join(WORDS[start : start + rng.randint(10, 190)]) for start in starts]


class Onnx:
    def __init__(self, batch_size):
        self._session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)
        self._batch_size = batch_size

    def __call__(self, texts):
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda at: len(tokens[at]))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            ids = np.zeros((len(batch), len(tokens[batch[-1]])), np.int64)
            for row, at in enumerate(batch):
                ids[row, : len(tokens[at])] = tokens[at]
            mask = (ids > 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            (rows,) = self._session.run(None, inputs)
            vectors[batch] = (mask[:, None].astype(np.float32) @ rows)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="of the rivals")
    arguments, rng = parser.parse_args(), random.Random(0)
    onnxruntime.disable_telemetry_events()
    llm, reference = LLM(MODEL), SentenceTransformer(MODEL, device="cpu")

    def reprise(texts):
        results = llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
        return [result.outputs.embedding for result in results]

    engines = {
        "Reprise": reprise,
        "Reprise, again": reprise,
        "sentence-transformers": lambda texts: reference.encode(
            texts, batch_size=arguments.batch_size
        ),
        "ONNX Runtime": Onnx(arguments.batch_size),
    }
    seconds = {name: [] for name in engines}
    for count in (20, *[arguments.passages] * arguments.rounds):  # The first warms them up.
        texts, vectors = passages(rng, count), []
        for name, embed in engines.items():
            start = time.perf_counter()
            vectors.append(embed(texts))
            seconds[name].append(time.perf_counter() - start)
        assert all(np.multiply(own, vectors[0]).sum(1).min() > 0.999 for own in vectors)
    for name, taken in seconds.items():
        ratios = np.divide(taken, seconds["Reprise"])[1:]
        print(
            f"{name:24}{statistics.median(taken[1:]):8.3f} s  {statistics.median(ratios):.4f}x "
            f"Reprise's time ({min(ratios):.4f} to {max(ratios):.4f})"
        )


if __name__ == "__main__":
    main()
