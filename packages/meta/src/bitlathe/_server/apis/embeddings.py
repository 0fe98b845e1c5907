"""/v1/embeddings"""

from __future__ import annotations

import base64
from typing import Literal

import torch
from pydantic import Field
from starlette.responses import Response
from torch import Tensor

from bitlathe._chat.embedding import embed
from bitlathe._server.apis.encoding import Encoding, Inputs, check_length, in_batches, tokenized
from bitlathe._server.apis.fields import Texts, each_text, named
from bitlathe._server.errors import ApiError
from bitlathe._server.jobs import Job
from bitlathe._server.models import Embedder
from bitlathe._server.replies import reply


class EmbeddingBody(Encoding):
    harmless = dict.fromkeys(("embd_normalize", "prompt_name"), ())

    normalize: Literal[True] | None = named("normalize", "use_activation")
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    dimensions: int | None = Field(None, ge=1)


async def create(model: Embedder, body: EmbeddingBody, job: Job) -> Response:
    def tokens(name: str, given: str | list[int]) -> Inputs:
        longest = body.longest(model)
        if isinstance(given, str) and given:
            return tokenized(model, name, longest, given.lower() if lowers else given)
        ids = [] if isinstance(given, str) else given[:longest]
        check_length(model, name, len(ids))
        model.prompter.check_tokens(name, ids)
        return {"input_ids": ids}

    def vectors(batch: list[Inputs]) -> Tensor:
        texts = [each["input_ids"] for each in batch]
        found = torch.stack(embed(model.model, model.pooling.steps, texts))
        if not found.isfinite().all():
            raise ValueError("an embedding is not finite; the weights may be damaged")
        if body.dimensions is None and not body.normalize:
            return found
        if (body.dimensions or 0) > (width := found.shape[1]):
            raise ApiError(400, f"dimensions must be {width} at most", param="dimensions")
        return torch.nn.functional.normalize(found[:, : body.dimensions])

    def written(vector: Tensor) -> list[float] | str:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()

    lowers, given = model.pooling.is_lowercase, enumerate(each_text(body.input))
    inputs = await job.prepare(lambda: [tokens(f"input {at}", each) for at, each in given])
    data = (
        {"object": "embedding", "index": index, "embedding": written(vector)}
        for index, vector in enumerate(await in_batches(job, inputs, vectors))
    )
    usage = {"prompt_tokens": job.input_tokens, "total_tokens": job.input_tokens}
    return await reply({"object": "list", "data": data, "model": model.name, "usage": usage})
