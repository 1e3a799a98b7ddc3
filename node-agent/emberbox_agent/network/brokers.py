"""Starts a broker for a namespace when it needs one, and ends it when it has been idle."""

import asyncio
import itertools
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from emberbox_agent.broker.channel import Channel
from emberbox_agent.settings import Settings

log = logging.getLogger(__name__)

COMMAND = [sys.executable, "-PBm", "emberbox_agent.broker"]
_IDLE_SECONDS = 600
# Not all of the agent's, which can have a proxy's password.
_INHERITED_VARIABLES = ("PYTHON", "OPENSSL_")


@dataclass
class _Broker:
    process: subprocess.Popen[bytes]
    uid: int
    channel: Channel
    connections: int = 0
    timer: asyncio.TimerHandle | None = None


class Brokers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._by_namespace: dict[str, _Broker] = {}

    @contextmanager
    def hand_over(self, namespace: str, guest: socket.socket) -> Iterator[Channel]:
        """Yield the channel of this one connection. The broker drops the connection after the block."""
        broker = self.start(namespace)
        channel, its_end = Channel.pair()
        broker.connections += 1
        try:
            with closing(channel):
                with its_end:
                    broker.channel.send({}, guest, its_end)
                yield channel
        finally:
            broker.connections -= 1
            self._end_later(namespace, broker)

    def start(self, namespace: str) -> _Broker:
        """Return at once. Connections queue until the process is up."""
        if (broker := self._by_namespace.get(namespace)) and (status := broker.process.poll()) is not None:
            log.warning("the broker of %s ended with status %d", namespace, status)
            self._end(namespace)
        if namespace not in self._by_namespace:
            self._by_namespace[namespace] = self._spawn()
        self._end_later(namespace, broker := self._by_namespace[namespace])
        return broker

    def close(self) -> None:
        for namespace in list(self._by_namespace):
            self._end(namespace)

    def _spawn(self) -> _Broker:
        taken = {each.uid for each in self._by_namespace.values()}
        uid = next(each for each in itertools.count(self._settings.first_uid - 1, -1) if each not in taken)
        channel, its_end = Channel.pair()
        variables = {name: text for name, text in os.environ.items() if name.startswith(_INHERITED_VARIABLES)}
        with its_end, os.fdopen(os.memfd_create("authorities"), "w") as authorities:
            authorities.write(self._settings.broker.trusted())
            authorities.flush()
            process = subprocess.Popen(
                [*COMMAND, str(uid), f"/proc/self/fd/{authorities.fileno()}"],
                stdin=its_end.fileno(),
                pass_fds=[authorities.fileno()],
                env=variables,
                start_new_session=True,
            )
        return _Broker(process, uid, channel)

    def _end_later(self, namespace: str, broker: _Broker) -> None:
        def end_if_idle() -> None:
            if not broker.connections and self._by_namespace.get(namespace) is broker:
                self._end(namespace)

        if broker.timer:
            broker.timer.cancel()
        broker.timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, end_if_idle)

    def _end(self, namespace: str) -> None:
        broker = self._by_namespace.pop(namespace)
        broker.channel.close()
        broker.process.kill()
        broker.process.wait()
