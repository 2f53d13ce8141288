"""/score and /rerank, in vLLM's shapes. The second is Jina's and Cohere's too."""

import time
import uuid
from typing import Annotated, Any

from fastapi import Request
from pydantic import AliasChoices, BeforeValidator, Field

from reprise.pooling.job import Result, Rules, pairs_of
from reprise.server.http.json_io import Json, json_router
from reprise.server.protocols.body import Many, Object
from reprise.server.protocols.pooling import PoolingBody, PoolingCall, require_few, usage
from reprise.server.service import BaseServiceDep

router = json_router()


def _text_of(document: Any) -> Any:
    """Clients of Jina and of Cohere may wrap a document's text in an object."""
    return document.get("text", document) if isinstance(document, dict) else document


Texts = str | Many[Annotated[str, BeforeValidator(_text_of)]]


class _PairsBody(PoolingBody):
    queries: Texts
    documents: Texts
    instruction: str | None = None
    chat_template_kwargs: Object = {}  # noqa: RUF012
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0

    def rules(self) -> Rules:
        instruction = self.chat_template_kwargs.get("instruction", self.instruction)
        return (
            super()
            .rules()
            ._replace(
                instruction=None if instruction is None else str(instruction),
                query_tokens=self.max_tokens_per_query,
                document_tokens=self.max_tokens_per_doc,
            )
        )

    async def score(self, call: PoolingCall) -> list[Result]:
        require_few(
            [self.documents] if isinstance(self.documents, str) else self.documents, "documents"
        )
        inputs = pairs_of(self.queries, self.documents)
        return call.info.scores(await call.run(inputs, "documents"), self.use_activation)


class ScoreBody(_PairsBody):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )


class RerankBody(_PairsBody):
    queries: str = Field(validation_alias="query")
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, service: BaseServiceDep, http: Request) -> Json:
    results = await body.score(call := PoolingCall(body, "score", service, http))
    data = [
        {"index": index, "object": "score", "score": result.row.item()}
        for index, result in enumerate(results)
    ]
    head = {"id": f"score-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    return Json(head | {"model": call.model, "data": data, "usage": usage(results)})


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, service: BaseServiceDep, http: Request) -> Json:
    results = await body.score(call := PoolingCall(body, "score", service, http))
    texts = [body.documents] if isinstance(body.documents, str) else body.documents
    scores = [result.row.item() for result in results]
    ranked = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])
    ]
    head = {"id": f"rerank-{uuid.uuid4().hex}", "model": call.model}
    return Json(head | {"usage": usage(results), "results": ranked[: body.top_n or None]})
