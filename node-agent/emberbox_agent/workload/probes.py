"""Running a readiness probe once."""

import re

from emberbox_agent.errors import AgentError
from emberbox_agent.guest.channel import GuestError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import Until
from emberbox_agent.workload.runner import Runner, why_failed
from emberbox_api.status import Reason
from emberbox_api.workload import HttpProbe, Probe

_STATUS_LINE = re.compile(rb"HTTP/\d\.\d (\d{3})")
_STATUS_LINE_LENGTH = 12


async def require_ready(runner: Runner, probe: Probe) -> None:
    try:
        why = await _why_not_ready(runner, probe)
    except GuestError as error:
        why = str(error)
    if why:
        pending = AgentError(Reason.PROBE_PENDING, f"The readiness probe has not passed: {why}.")
        pending.retry_after = probe.period_seconds
        raise pending


async def _why_not_ready(runner: Runner, probe: Probe) -> str | None:
    timeout = probe.timeout_seconds
    if probe.exec:
        async with runner.running(await runner.program(probe.exec.command), timeout) as command:
            return await why_failed(command, timeout)
    if probe.http_get:
        async with runner.running(
            await runner.dialler("connect", probe.http_get.port), timeout
        ) as connection:
            return await _why_no_page(connection, probe.http_get)
    assert probe.tcp_socket
    port = probe.tcp_socket.port
    async with runner.running(await runner.dialler("knock", port), timeout) as attempt:
        return await why_failed(attempt, timeout) and f"nothing accepts connections on port {port}"


async def _why_no_page(connection: Process, page: HttpProbe) -> str | None:
    request = f"GET {page.path or '/'} HTTP/1.1\r\nHost: localhost:{page.port}\r\nConnection: close\r\n\r\n"
    await connection.write(0, request.encode())
    answer, ended = b"", None
    while len(answer) < _STATUS_LINE_LENGTH and not ended:
        output = await connection.read(Until.OUTPUT_OR_END, (len(answer), 0))
        answer, ended = answer + output.data[0], output.ended
    if not (status := _STATUS_LINE.match(answer)):
        return f"nothing answers HTTP on port {page.port}"
    return None if 200 <= int(status[1]) < 400 else f"the status was {int(status[1])}"
