"""The routes that run a model. The exchange and the OpenAPI document read this one table."""

import re
from dataclasses import dataclass
from functools import lru_cache

import msgspec
from fastapi import FastAPI

from batchproof_service.http.protocol import embeddings, inference, instances, reasons, rerank
from batchproof_service.http.protocol.call import Route

_LONGEST_PATH = 1024
_FAILURES = (400, 401, 404, 413, 415, 429, 503)


class Error(msgspec.Struct):
    """Why a request was refused. On OpenAI's route it is their object."""

    error: str | dict[str, str | None]


ROUTES = [
    *instances.ROUTES,
    *reasons.ROUTES,
    *inference.ROUTES,
    *embeddings.ROUTES,
    *rerank.ROUTES,
]
_PATTERNS = [
    (route, re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", template)))
    for route in ROUTES
    for template in route.templates
]


@dataclass(frozen=True, slots=True)
class Target:
    """A route, and the model that its path names, if it names one."""

    route: Route
    name: str = ""
    version: str | None = None


def find_target(path: str) -> Target | None:
    return (_remembered if len(path) < _LONGEST_PATH else _match)(path)


def _match(path: str) -> Target | None:
    for route, pattern in _PATTERNS:
        if match := pattern.fullmatch(path):
            return Target(route, **match.groupdict())
    return None


_remembered = lru_cache(maxsize=256)(_match)


def describe(api: FastAPI) -> None:
    """Add the routes to FastAPI's document, with the schemas of the types that parse them."""
    document = api.openapi()
    shared = document.setdefault("components", {}).setdefault("schemas", {})
    for route in ROUTES:
        prefix = route.parse.__module__.rpartition(".")[2]
        schemas, parts = msgspec.json.schema_components(
            [route.request, route.response, Error],
            ref_template=f"#/components/schemas/{prefix}.{{name}}",
        )
        shared |= {f"{prefix}.{name}": part for name, part in parts.items()}
        request, response, error = (
            {"content": {"application/json": {"schema": s}}} for s in schemas
        )
        failures = {str(status): {"description": "Refused", **error} for status in _FAILURES}
        for template in route.templates:
            names = re.findall(r"{(\w+)}", template)
            document["paths"][template] = {
                "post": {
                    "tags": ["predict"],
                    "summary": route.summary + ", with a given version" * ("version" in names),
                    "parameters": [
                        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                        for name in names
                    ],
                    "requestBody": {"required": True, **request},
                    "responses": {"200": {"description": "Answered", **response}, **failures},
                }
            }
