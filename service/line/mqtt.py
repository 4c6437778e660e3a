"""Publishes results. The broker has no say in a verdict, so results wait while it is away."""

import asyncio
import os
import ssl
from collections import deque
from contextlib import suppress

import aiomqtt

from models.errors import GyroscanError
from service.line.config import Mqtt
from service.line.links import DROPPED, Link

MOST_WAITING = 10_000
KEEP_ALIVE_SECONDS, RETRY_SECONDS, LAST_SECONDS = 5, 0.5, 2


class Publisher:
    def __init__(self, config: Mqtt) -> None:
        self.link, self._config = Link("mqtt"), config
        self._status = f"{config.topic}/status"
        self._waiting: deque[str] = deque()
        self._news, self._closing = asyncio.Event(), False
        self._tls = None
        if config.tls or config.ca_file:
            try:
                self._tls = ssl.create_default_context(cafile=config.ca_file)
            except OSError as error:
                raise GyroscanError(f"mqtt.ca_file: {error}") from None
        DROPPED.labels("message")

    def publish(self, message: str) -> None:
        if len(self._waiting) < MOST_WAITING:
            self._waiting.append(message)
        else:
            DROPPED.labels("message").inc()
        self._news.set()

    def _client(self, will: aiomqtt.Will | None) -> aiomqtt.Client:
        config = self._config
        return aiomqtt.Client(
            config.host,
            config.port or (8883 if self._tls else 1883),
            username=config.username,
            password=os.environ.get("GYROSCAN_MQTT_PASSWORD"),
            tls_context=self._tls,
            will=will,
            keepalive=KEEP_ALIVE_SECONDS,
            timeout=KEEP_ALIVE_SECONDS,
        )

    async def check(self) -> None:
        """Publishes nothing, since the line may be running."""
        try:
            async with self._client(None):
                self.link.works()
        except aiomqtt.MqttError as error:
            self.link.fails(str(error))

    async def run(self) -> None:
        while not self._closing:
            try:
                async with self._client(aiomqtt.Will(self._status, "offline", 1, True)) as client:
                    await client.publish(self._status, "online", 1, retain=True)
                    self.link.works()
                    async with asyncio.TaskGroup() as tasks:
                        # No message ever comes. The wait fails as soon as the broker is lost.
                        watching = tasks.create_task(_until_lost(client))
                        await self._send(client)
                        watching.cancel()
                    await client.publish(self._status, "offline", 1, retain=True)
            except* aiomqtt.MqttError as errors:
                self.link.fails(str(errors.exceptions[0]))
                await asyncio.sleep(RETRY_SECONDS)

    async def _send(self, client: aiomqtt.Client) -> None:
        while self._waiting or not self._closing:
            if self._waiting:  # It leaves the queue only once the broker has it.
                await client.publish(f"{self._config.topic}/result", self._waiting[0], 1)
                self._waiting.popleft()
            else:
                self._news.clear()
                await self._news.wait()

    async def finish(self, running: asyncio.Task[None]) -> None:
        """Gives the task of `run` a moment to send what is left."""
        self._closing = True
        self._news.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(running, LAST_SECONDS)


async def _until_lost(client: aiomqtt.Client) -> None:
    await anext(client.messages)
