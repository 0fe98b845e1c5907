"""/v1/rerank, in the form of Cohere, Jina and vLLM."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from bitlathe._chat.embedding import score
from bitlathe._server.apis.encoding import Encoding, Inputs, in_batches, tokenized
from bitlathe._server.apis.fields import SEVERAL, Object, named
from bitlathe._server.jobs import Job
from bitlathe._server.models import Reranker
from bitlathe._server.replies import new_id, reply


class _Document(Object):
    text: str


class RerankBody(Encoding):
    harmless = dict.fromkeys(
        ("max_tokens_per_doc", "max_chunks_per_doc", "rank_fields", "raw_scores"), (False, ["text"])
    )

    query: str = Field(min_length=1)
    documents: Annotated[list[str | _Document], SEVERAL]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = True
    use_activation: bool | None = named("use_activation", "activation")


async def create(model: Reranker, body: RerankBody, job: Job) -> Response:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def pairs() -> list[Inputs]:
        longest = body.longest(model)
        return [
            tokenized(model, f"document {index} with the query", longest, body.query, text)
            for index, text in enumerate(texts)
        ]

    def scores(batch: list[Inputs]) -> list[float]:
        logits = score(model.model, batch)
        if not logits.isfinite().all():
            raise ValueError("a score is not finite; the weights may be damaged")
        has_sigmoid = model.has_sigmoid and body.use_activation is not False
        return (logits.sigmoid() if has_sigmoid else logits).tolist()

    found = await in_batches(job, await job.prepare(pairs), scores)
    results = [
        {"index": index, "relevance_score": found[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(texts)), key=lambda at: -found[at])[: body.top_n or None]
    ]
    usage = {"prompt_tokens": job.input_tokens, "total_tokens": job.input_tokens}
    head = {"id": new_id("rerank-"), "model": model.name}
    return await reply(head | {"results": results, "usage": usage})
