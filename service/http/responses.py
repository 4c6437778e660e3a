from pydantic import BaseModel
from starlette.responses import Response


def json_response(reply: BaseModel) -> Response:
    """FastAPI would validate and copy a reply that already has the right type."""
    return Response(reply.model_dump_json(), media_type="application/json")
