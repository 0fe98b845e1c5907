"""/v1/embeddings."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from starlette.responses import JSONResponse, Response
from starlette.types import Receive

from bitlathe._chat.embedding import embed
from bitlathe._chat.prompts import Prompter
from bitlathe._server import schemas
from bitlathe._server.errors import ApiError
from bitlathe._server.pooling import Pooling
from bitlathe._server.worker import Worker

_BATCH_TOKENS = 2048
"""With padding. Other requests get a turn between batches."""


class Embeddings:
    def __init__(
        self, name: str, prompter: Prompter, model: Any, pooling: Pooling, worker: Worker
    ) -> None:
        self._name, self._prompter, self._worker = name, prompter, worker
        self._model, self._pooling = model, pooling

    async def create(self, body: schemas.Embedding, receive: Receive) -> Response:
        job = self._worker.admit(receive)
        texts = await job.tokenize(lambda: list(map(self._tokens, schemas.each_text(body.input))))
        vectors: dict[int, Any] = {}
        for batch in _batches(texts):
            found = await job.compute(partial(self._embed, [texts[at] for at in batch], body))
            vectors.update(zip(batch, found, strict=True))
        data = [
            {"object": "embedding", "index": i, "embedding": vectors[i]} for i in sorted(vectors)
        ]
        count = sum(map(len, texts))
        usage = {"prompt_tokens": count, "total_tokens": count}
        return JSONResponse({"object": "list", "data": data, "model": self._name, "usage": usage})

    def _tokens(self, given: str | list[int]) -> list[int]:
        if isinstance(given, list):
            return self._prompter.checked(given)
        if not given:
            raise ValueError("an input is empty; give some text")
        return self._prompter.text(given.lower() if self._pooling.is_lowercase else given)

    def _embed(self, texts: list[list[int]], body: schemas.Embedding) -> list[Any]:
        vectors = torch.stack(embed(self._model, self._pooling.steps, texts))
        if not vectors.isfinite().all():
            raise ValueError("an embedding is not finite; the weights may be damaged")
        if body.dimensions is not None:
            if body.dimensions > (width := vectors.shape[1]):
                raise ApiError(400, f"dimensions must be {width} at most", param="dimensions")
            vectors = torch.nn.functional.normalize(vectors[:, : body.dimensions])
        if body.encoding_format == "float":
            return vectors.tolist()
        return [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in vectors.numpy()]


def _batches(texts: list[list[int]]) -> Iterator[list[int]]:
    """The places of texts of about one length, so that little of a batch is padding."""
    order = sorted(range(len(texts)), key=lambda at: -len(texts[at]))
    while order:
        count = max(1, _BATCH_TOKENS // len(texts[order[0]]))
        yield order[:count]
        order = order[count:]
