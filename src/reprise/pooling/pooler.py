"""A pooling model with its cache of results. Callers drive it a chunk at a time."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from reprise.engine.delta import Delta
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor, check_salt
from reprise.engine.request import Request, RequestOptions
from reprise.errors import GenerationError
from reprise.models.pooling.bert import BLOCK_SIZE, Bert, Encoded
from reprise.pooling.encoding import InputEncoder
from reprise.pooling.job import Job, PoolerInfo, Result
from reprise.pooling.store import ResultStore
from reprise.sampling_params import SamplingParams

Chunk = dict[bytes, Encoded]  # Inputs to compute together, by their keys.
_ONE_ROW = SamplingParams(max_tokens=1, temperature=0, seed=0, detokenize=False)


class EncoderModel(NamedTuple):
    bert: Bert

    @property
    def chunk_tokens(self) -> int:
        return self.bert.chunk_tokens

    def run(self, texts: Sequence[Encoded], job: Job) -> list[Result]:
        rows = self.bert.run(texts)
        return [Result(text.tokens, row) for text, row in zip(texts, rows, strict=True)]


class DecoderModel(NamedTuple):
    """An input is a request like any other, so those that start alike hit the prefix cache."""

    processor: InputProcessor
    engine: Engine
    answers: tuple[int, ...]  # Its row is the first one's logit less the second's, if it has any.

    @property
    def chunk_tokens(self) -> int:
        return 16 * self.engine.step_tokens

    def run(self, texts: Sequence[Encoded], job: Job) -> list[Result]:
        """For a caller that has the engine to itself."""
        requests = self.requests(texts, job)
        return self.results(requests, list(self.engine.run(requests)))

    def requests(self, texts: Sequence[Encoded], job: Job) -> list[Request]:
        outputs = np.array(self.answers) if self.answers else slice(None)
        options = RequestOptions(tenant=job.tenant, namespace=job.namespace, outputs=outputs)
        return [self.processor.request(text.tokens, _ONE_ROW, options) for text in texts]

    def results(self, requests: Sequence[Request], deltas: Sequence[Delta]) -> list[Result]:
        by_id, results = {delta.request_id: delta for delta in deltas}, []
        for request in requests:
            row, prefill = by_id[request.id].row, by_id[request.id].prefill
            assert row is not None
            assert prefill
            row = row[:1] - row[1:].sum() if self.answers else row
            results.append(Result(request.chain.tokens, row, prefill.cached_tokens))
        return results


@dataclass(frozen=True)
class Pooler:
    info: PoolerInfo
    model: EncoderModel | DecoderModel
    encoder: InputEncoder
    store: ResultStore | None
    identity: bytes  # Of all that decides a result, besides the tokens.


class Work:
    """A job's progress. What is stored is looked up by its tokens, however they came about."""

    def __init__(self, pooler: Pooler, job: Job) -> None:
        """Raises InvalidValue if any input cannot run."""
        check_salt(job.namespace.salt)
        pooler.encoder.check(job.rules)
        self._model, self._store, self._job = pooler.model, pooler.store, job
        encoded = pooler.encoder.encode(job.inputs, job.rules, job.field)
        scope = sha256(pooler.identity + job.namespace.root).digest()
        self._keys = [_key(scope, text) for text in encoded]
        self._known: dict[bytes, Result] = {}
        self._missing = self._without_stored(dict(zip(self._keys, encoded, strict=True)))

    def chunks(self) -> Iterator[Chunk]:
        chunk: Chunk = {}
        tokens = 0
        for key, text in self._missing.items():
            size = -(-len(text.tokens) // BLOCK_SIZE) * BLOCK_SIZE
            if chunk and tokens + size > self._model.chunk_tokens:
                yield chunk
                chunk, tokens = {}, 0
            chunk[key] = text
            tokens += size
        if chunk:
            yield chunk

    def compute(self, chunk: Chunk) -> None:
        """For a caller that has the model to itself. Another job may have done some meanwhile."""
        if chunk := self._without_stored(chunk):
            self.finish(chunk, self._model.run(list(chunk.values()), self._job))

    def finish(self, chunk: Chunk, results: Sequence[Result]) -> None:
        """They are stored at once, so a job that is broken off has not run in vain."""
        if not all(np.isfinite(result.row).all() for result in results):
            raise GenerationError("The model's outputs are not finite. Its weights may be damaged.")
        computed = dict(zip(chunk, results, strict=True))
        self._known |= computed
        if self._store:
            rows = {key: result.row for key, result in computed.items()}
            self._store.save(self._job.namespace.realm, rows)

    def results(self) -> list[Result]:
        """An input that repeats an earlier one of the job counts as cached."""
        results = []
        for key in self._keys:
            results.append(result := self._known[key])
            if result.cached_tokens < len(result.tokens):
                self._known[key] = result._replace(cached_tokens=len(result.tokens))
        return results

    def _without_stored(self, texts: Chunk) -> Chunk:
        for key, row in (self._store.find(list(texts)) if self._store else {}).items():
            self._known[key] = Result(texts[key].tokens, row, len(texts[key].tokens))
        return {key: text for key, text in texts.items() if key not in self._known}


def _key(scope: bytes, text: Encoded) -> bytes:
    return sha256(scope + array("I", [text.second or 0, *text.tokens]).tobytes()).digest()
