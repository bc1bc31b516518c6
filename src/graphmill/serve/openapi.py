"""The routes that take a query, and the OpenAPI document of all routes."""

from typing import Any, NamedTuple

import msgspec

from graphmill import __version__
from graphmill.serve import messages
from graphmill.serve.limits import MAX_EXPLAINED, MAX_LISTED, Limits


class Query(NamedTuple):
    request: type[messages.Request]
    answer: type[msgspec.Struct]
    summary: str


# Each is POST /v1/NAME, and the method of that name of a service.
QUERIES = {
    "predict": Query(messages.Predict, messages.Predictions, "Predictions for ids, new nodes or pairs"),
    "explain": Query(messages.Explain, messages.Explanations, "The columns, features and rows behind predictions"),
    "embed": Query(messages.Embed, messages.Embeddings, "Embeddings of ids or new nodes"),
    "links": Query(messages.Links, messages.Rankings, "The likeliest links of ids or new nodes"),
    "complete": Query(messages.Complete, messages.Completions, "The likeliest missing parts of triples"),
    "similar": Query(messages.Similar, messages.Rankings, "Nearest neighbours among the embeddings"),
    "suggest": Query(messages.Suggest, messages.Suggestions, "The ids and names that match a text"),
}
_FAILURES = {
    400: "The body is not JSON",
    401: "The bearer token is missing or wrong",
    403: "A server without a token was reached under another name than its loopback address",
    404: "An id is not known",
    408: "The body came too slowly",
    413: "The body is too large",
    422: "The request has the wrong shape, is over a limit, or is not one that this model answers",
    503: "The server is overloaded, or has no model yet",
}


def document(limits: Limits, has_token: bool, examples: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    types = [messages.Health, messages.Description, messages.Failure, *(one for q in QUERIES.values() for one in q[:2])]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {one: {"application/json": {"schema": schema}} for one, schema in zip(types, schemas, strict=True)}
    for query in QUERIES.values():
        _state_limits(components[query.request.__name__]["properties"], limits)
    components["Explain"]["properties"]["ids"]["maxItems"] = min(MAX_EXPLAINED, limits.max_batch)

    def operation(name: str, summary: str, answer: Any, *failures: int) -> dict[str, Any]:
        responses = {"200": {"description": "The answer", "content": answer}}
        responses |= {
            str(code): {"description": _FAILURES[code], "content": content[messages.Failure]} for code in failures
        }
        is_guarded = has_token and 401 in failures
        return {
            "operationId": name,
            "summary": summary,
            "responses": responses,
            "security": [{"token": []}] * is_guarded,
        }

    text = {"text/plain": {"schema": {"type": "string"}}}
    paths = {
        "/healthz": {"get": operation("health", "200 once there is a model", content[messages.Health], 403, 503)},
        "/metrics": {"get": operation("metrics", "Counters and gauges for Prometheus", text, 401, 403)},
        "/v1/model": {"get": operation("model", "What is served", content[messages.Description], 401, 403, 503)},
    }
    for name, query in QUERIES.items():
        shown = {f"example{at + 1}": {"value": example} for at, example in enumerate(examples.get(name, ()))}
        body = {"application/json": content[query.request]["application/json"] | ({"examples": shown} if shown else {})}
        post = operation(name, query.summary, content[query.answer], *_FAILURES)
        paths[f"/v1/{name}"] = {"post": post | {"requestBody": {"required": True, "content": body}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "graphmill", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _state_limits(properties: dict[str, Any], limits: Limits) -> None:
    most = dict.fromkeys(("ids", "nodes", "edges", "triples"), limits.max_batch) | {"candidates": MAX_LISTED}
    for name in properties.keys() & most.keys():
        properties[name]["maxItems"] = most[name]
    if "k" in properties:
        properties["k"]["maximum"] = limits.max_k
