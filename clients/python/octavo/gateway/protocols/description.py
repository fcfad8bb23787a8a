"""Serves /version and /openapi.json, which describe the gateway itself."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

from aiohttp import web
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import BeforeValidatorFunctionSchema

from octavo.gateway.operations.context import Call
from octavo.gateway.operations.schemas import Body, Json

_PATH_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_RESPONSES = {
    "200": {"description": "The answer, or with `stream` its server-sent events."},
    "default": {"description": "An error, with a message that names the field at fault."},
}


class Endpoint(NamedTuple):
    method: str
    path: str
    body: type[Body] | None = None
    takes_form: bool = False
    needs_key: bool = True


class _WithShorthands(GenerateJsonSchema):
    """A list or an object that is converted before it is checked may be given as one string."""

    def function_before_schema(self, schema: BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        checked = super().function_before_schema(schema)
        is_declared = "json_schema_input_schema" in schema
        return checked if is_declared else {"anyOf": [checked, {"type": "string"}]}


@cache
def _version() -> str:
    return version("octavo")


async def get_version(call: Call) -> web.Response:
    return web.json_response({"version": _version()})


def openapi_document(endpoints: Iterable[Endpoint]) -> Json:
    """Describes the routes, with the schemas by which their bodies are checked."""
    endpoints = list(endpoints)
    references, definitions = models_json_schema(
        [(it.body, "validation") for it in endpoints if it.body],
        ref_template="#/components/schemas/{model}",
        schema_generator=_WithShorthands,
    )
    paths: dict[str, Json] = {}
    for endpoint in endpoints:
        operation: Json = {"responses": _RESPONSES}
        if names := _PATH_PARAMETER.findall(endpoint.path):
            parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name, **parameter} for name in names]
        if endpoint.body:
            kind = "multipart/form-data" if endpoint.takes_form else "application/json"
            content = {kind: {"schema": references[endpoint.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if not endpoint.needs_key:
            operation["security"] = []
        path = _PATH_PARAMETER.sub(r"{\1}", endpoint.path)
        paths.setdefault(path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Octavo", "version": _version()},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"api_key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"api_key": []}],
    }
