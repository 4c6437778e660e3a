"""Calls the inspection service."""

import asyncio
import os
from typing import Any

import aiohttp

from service.line.cameras.base import Frame
from service.line.config import Service
from service.line.links import Link
from service.line.results import Failed, Fault, Outcome

WATCH_SECONDS, ANSWER_SECONDS = 0.5, 5
BROKEN = (aiohttp.ClientError, OSError, ValueError)  # The last is a reply that is not JSON.


class Client:
    def __init__(self, service: Service) -> None:
        self.link, self._url = Link("service"), str(service.url).rstrip("/")
        self.models: set[str] = set()  # As NAME, and as NAME:VERSION.
        key = os.environ.get("GYROSCAN_API_KEY", "").strip()
        headers = {"Authorization": key and f"Bearer {key}", "X-Lot": service.lot}
        self._session = aiohttp.ClientSession(
            headers={name: value for name, value in headers.items() if value},
            timeout=aiohttp.ClientTimeout(),  # The deadline limits each call.
        )

    async def close(self) -> None:
        await self._session.close()

    async def _call(self, method: str, path: str, **options: Any) -> Any:
        url = self._url + path
        try:
            async with self._session.request(
                method, url, allow_redirects=False, **options
            ) as reply:
                body = await reply.json() if reply.content_type == "application/json" else None
        except BROKEN as error:
            self.link.fails(reason := f"the service does not answer: {error}")
            raise Failed(Fault.SERVICE, reason) from None
        match reply.status, body:
            case 200, dict():
                return body
            case _, {"error": {"message": message}}:
                raise Failed(Fault.SERVICE, f"the service answered {reply.status}: {message}")
        raise Failed(Fault.SERVICE, f"the answer, {reply.status}, is not one of gyroscan's")

    async def judge(self, camera: str, model: str, frame: Frame, part_id: str) -> Outcome:
        query: dict[str, Any] = {"model": model}
        if raw := frame.raw:
            query |= {"width": raw.width, "height": raw.height, "pixel_format": str(raw.format)}
        headers = {"X-Part-Id": part_id}
        reply = await self._call("POST", "/score", params=query, headers=headers, data=frame.data)
        if reply.get("part_id") != part_id:
            raise Failed(Fault.SERVICE, "the service's answer is about another part")
        match reply.get("verdict"):
            case "pass":
                return Outcome("pass", views={camera: reply})
            case "reject":
                return Outcome("fail", views={camera: reply})
        reason = f"{camera}: {reply.get('reason')}"
        return Outcome("error", Fault.UNINSPECTABLE, reason, {camera: reply})

    async def watch(self) -> None:
        while True:
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._call("GET", "/readyz")
                    loaded = (await self._call("GET", "/models")).get("models", [])
                self.models = {
                    name
                    for one in loaded
                    for name in (one["name"], "{name}:{version}".format(**one))
                }
                self.link.works()
            except Failed as error:
                self.link.fails(str(error))
            except TimeoutError:
                self.link.fails(f"the service did not answer within {ANSWER_SECONDS} s")
            await asyncio.sleep(WATCH_SECONDS)
