"""The routes of embedding, classifying and scoring models."""

import base64
import struct

from aiohttp import web

from ..errors import Json
from ..text import GARBAGE, vector
from .call import ApiCall, reply

DIMENSIONS = 16


async def embeddings(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    vectors, tokens = await _embed(call, call.texts("input"))
    packed = call.get("encoding_format", str, "float") == "base64"
    rows = [{"object": "embedding", "embedding": _base64(row) if packed else row} for row in vectors]
    return _listing(call, "embd", rows, tokens)


async def cohere_embed(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    texts = call.texts("texts")
    vectors, tokens = await _embed(call, texts)
    return reply(
        {
            "id": f"embd-{call.id}",
            "embeddings": {"float": vectors},
            "texts": texts,
            "meta": {"api_version": {"version": "2"}, "billed_units": {"input_tokens": tokens}},
            "response_type": "embeddings_by_type",
        }
    )


async def pooling(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    vectors, tokens = await _embed(call, call.texts("input"))
    return _listing(call, "pooling", [{"object": "pooling", "data": row} for row in vectors], tokens)


async def classify(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    vectors, tokens = await _embed(call, call.texts("input"))
    chances = [(1 + row[0]) / 2 for row in vectors]
    rows = [{"label": f"LABEL_{round(p)}", "probs": [1 - p, p], "num_classes": 2} for p in chances]
    return _listing(call, "classify", rows, tokens)


async def score(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    names = ("queries", "documents") if "queries" in call.body else ("text_1", "text_2")
    scores, tokens = await _similarities(call, call.texts(names[0]), call.texts(names[1]))
    return _listing(call, "score", [{"object": "score", "score": value} for value in scores], tokens)


async def rerank(request: web.Request) -> web.Response:
    call = await ApiCall.read(request)
    documents, top_n = call.texts("documents"), call.get("top_n", int, 0)
    scores, tokens = await _similarities(call, call.texts("query"), documents)
    best = sorted(range(len(documents)), key=lambda index: -scores[index])[: top_n or None]
    results = [{"index": i, "document": {"text": documents[i]}, "relevance_score": scores[i]} for i in best]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply({"id": f"score-{call.id}", "model": call.model, "usage": usage, "results": results})


async def _embed(call: ApiCall, texts: list[str]) -> tuple[list[list[float]], int]:
    dimensions = call.at_least_one("dimensions") or DIMENSIONS
    for text in texts:
        call.count_prompt(text)
    with call.job() as job:
        tokens = await job.pool(texts)
    return [vector(GARBAGE + text if call.engine.garbage else text, dimensions) for text in texts], tokens


async def _similarities(call: ApiCall, queries: list[str], documents: list[str]) -> tuple[list[float], int]:
    """Of one query with every document, or of queries and documents in pairs."""
    vectors, tokens = await _embed(call, queries + documents)
    pairs = [(vectors[i % len(queries)], row) for i, row in enumerate(vectors[len(queries) :])]
    return [sum(a * b for a, b in zip(*pair, strict=True)) for pair in pairs], tokens


def _base64(row: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()


def _listing(call: ApiCall, id_prefix: str, rows: list[Json], tokens: int) -> web.Response:
    return reply(
        {
            "id": f"{id_prefix}-{call.id}",
            "object": "list",
            "created": call.created,
            "model": call.model,
            "data": [{"index": index, **row} for index, row in enumerate(rows)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }
    )
