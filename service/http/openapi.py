"""The parts of the OpenAPI document that FastAPI cannot see, since routes read raw bodies."""

from typing import Any

from fastapi import FastAPI

from service.http.parameters import NoParameters
from service.replies import LONGEST_PART_ID, ErrorReply

_MEANINGS = {
    400: "A bad or unknown parameter, or a body that is not a whole image",
    401: "The key is missing or wrong",
    403: "No key is set, and the client is not a direct one on this machine",
    404: "The model is not loaded, or the history does not hold this",
    408: "The upload took too long",
    413: "Too many bytes or pixels",
    422: "An image that the model cannot take or, on /mask and /embed, an uninspectable frame",
    503: "Overloaded, past the deadline or failing: try again after Retry-After seconds",
}
FILE = {"schema": {"type": "string", "format": "binary"}}
_FORM = {
    "schema": {"type": "object", "required": ["image"], "properties": {"image": FILE["schema"]}}
}
_BODY = {
    "description": "A JPEG, PNG, BMP, TIFF, PGM/PPM or WebP file, or a camera's raw frame.",
    "required": True,
    "content": {"multipart/form-data": _FORM, "application/octet-stream": FILE},
}
_PART_ID = {
    "name": "X-Part-Id",
    "in": "header",
    "description": "Your name for the part, in UTF-8. The same frame under another is refused.",
    "schema": {"type": "string", "maxLength": LONGEST_PART_ID},
}
_LOT = _PART_ID | {"name": "X-Lot", "description": "The part's lot, in UTF-8, for the history."}
_PICTURE = {
    "description": "A PNG, or JSON with ?format=json",
    "content": {"image/png": FILE},
    "headers": {
        "X-Verdict": {"required": True, "schema": {"type": "string", "enum": ["pass", "reject"]}},
        "X-Model": {"required": True, "schema": {"type": "string"}, "description": "NAME:VERSION"},
        "X-Cached": {"required": True, "schema": {"type": "string", "enum": ["true", "false"]}},
    },
}


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For routes whose own replies are not JSON, too."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


_LABELS = {
    "description": "A PNG of labels: 0 for background, clusters from 1",
    "content": {"image/png": FILE},
}
_ERRORS = {status: {"description": why, "model": ErrorReply} for status, why in _MEANINGS.items()}
GIVES_PICTURE = {200: _PICTURE, **_ERRORS}
GIVES_LABELS = {200: _LABELS, **errors(*_MEANINGS)}


def takes_image(parameters: type[NoParameters], responses: Any = _ERRORS) -> dict[str, Any]:
    extra = {"requestBody": _BODY, "parameters": [*parameters.documented(), _PART_ID, _LOT]}
    return {"openapi_extra": extra, "responses": responses}


def describe_key(api: FastAPI) -> None:
    """Marks the routes that the gate guards as taking a bearer token, where one is set."""
    document = api.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path in document["paths"].values():
        for operation in path.values():
            if "401" in operation["responses"]:
                operation["security"] = [{"key": []}, {}]
