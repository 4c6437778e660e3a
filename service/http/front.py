"""Sends each HTTP request through the gate, and then to our routes or to BentoML's."""

from starlette.types import ASGIApp, Receive, Scope, Send

from service.http import paths
from service.http.bento_inputs import ReadsInput
from service.http.gate import Gate
from service.http.routes import api, record_failure
from service.http.uploads import Uploads
from service.settings import Settings


class Front:
    """BentoML's other pages stay hidden. Its start page would load scripts from the internet."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        api.state.uploads = uploads = Uploads(settings)
        self._bentoml, self._bento_apis = app, ReadsInput(app, uploads)
        self._gate = Gate(self._route, settings, record_failure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._gate if scope["type"] == "http" else self._bentoml)(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in paths.BENTO_APIS and scope["method"] == "POST":
            await self._bento_apis(scope, receive, send)
        elif scope["path"] in paths.BENTO_PAGES and scope["method"] in ("GET", "HEAD"):
            await self._bentoml(scope, receive, send)
        else:
            await api(scope, receive, send)
