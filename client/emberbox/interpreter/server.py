"""Runs in the guest: `python3 -c SOURCE PORT STARTUP ENVIRONMENT_FILE`. It needs Python 3.9 and ipykernel.

A context is one Jupyter kernel. `POST /execute` answers with JSON lines, and a client that hangs up
interrupts its code. The server checks no token: the gateway and the API server do that.
"""

import json
import os
import queue
import select
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

Json = dict[str, Any]

_BODY_LIMIT = 32 << 20
_CONTEXT_LIMIT = 32
_POLL_SECONDS = 0.2
_START_SECONDS = 1800
_POLLS_PER_INTERRUPT, _POLLS_UNTIL_KILL = 25, 300
"""5 s and a minute, without the time of a pause or a fork, by which the guest's clock may jump."""
_ALIASES = {"js": "javascript", "ts": "typescript", "python3": "python"}
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/json": "json",
    "e2b/data": "data",
}


class RefusedError(Exception):
    """Its arguments are an HTTP status and a message."""


class Context:
    def __init__(self, language: str, cwd: str, preloads: bool = False) -> None:
        self.about = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self._turn = threading.Lock()
        self._is_removed = False
        self._start(preloads)

    def execute(self, code: str, env: Json, has_left: Callable[[], bool]) -> Iterator[Json]:
        while not self._turn.acquire(timeout=_POLL_SECONDS):
            if has_left():
                return
        try:
            yield from self._execute(code, env, has_left)
        finally:
            self._turn.release()

    def restart(self) -> None:
        """Code that is running finds its kernel dead, and starts the new one."""
        self._manager.signal_kernel(9)
        while self._manager.is_alive() and not self._turn.locked():
            time.sleep(_POLL_SECONDS / 10)
        list(self.execute("", {}, lambda: False))

    def remove(self) -> None:
        self._is_removed = True
        self._manager.signal_kernel(9)
        with self._turn:
            self._stop()

    def _start(self, preloads: bool = False) -> None:
        # Unix sockets, so that the kernel has no port for the gateway to reach.
        self._sockets = tempfile.TemporaryDirectory(dir="/dev/shm")
        name, place = _kernel_for(self.about["language"]), self._sockets.name
        self._manager = KernelManager(
            kernel_name=name, transport="ipc", ip=f"{place}/socket", connection_file=f"{place}/kernel.json"
        )
        is_python = self.about["language"] == "python"
        options = ["--HistoryManager.enabled=False"] * is_python
        self._manager.start_kernel(cwd=self.about["cwd"], extra_arguments=options)
        self._client = self._manager.blocking_client()
        self._client.start_channels(stdin=False, hb=False)
        self._client.wait_for_ready(_START_SECONDS)
        if is_python:
            call = f"\ninstall(shell, {sys.argv[3]!r}, {preloads})"
            code = f"exec({sys.argv[2] + call!r}, {{'shell': get_ipython()}})"
            outcome = self._client.execute_interactive(code, silent=True, allow_stdin=False)["content"]
            if outcome["status"] != "ok":
                raise RuntimeError(f"the kernel cannot be set up: {outcome['evalue']}")

    def _stop(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        self._sockets.cleanup()

    def _execute(self, code: str, env: Json, has_left: Callable[[], bool]) -> Iterator[Json]:
        if not self._is_removed and not self._manager.is_alive():
            self._stop()
            self._start()
        if not code or self._is_removed:
            return
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata={"env": env})
        self._client.shell_channel.send(request)
        polls_alone, checked_at = 0, time.monotonic()
        while True:
            with suppress(queue.Empty):
                message = self._client.iopub_channel.get_msg(_POLL_SECONDS)
                if message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
                    if message["content"].get("execution_state") == "idle":
                        break
                    if event := _event(message["msg_type"], message["content"]):
                        yield event
            if (now := time.monotonic()) - checked_at < _POLL_SECONDS:
                continue
            checked_at = now
            if not self._manager.is_alive():
                why = "The kernel has ended, perhaps for want of memory. Its variables are lost."
                yield {"type": "error", "name": "KernelDied", "value": why, "traceback": ""}
                return
            if polls_alone or has_left():
                # A second interrupt that comes soon would hit the handling of the first.
                if polls_alone % _POLLS_PER_INTERRUPT == 0:
                    self._manager.signal_kernel(2 if polls_alone < _POLLS_UNTIL_KILL else 9)
                polls_alone += 1
        while self._client.shell_channel.msg_ready():
            self._client.shell_channel.get_msg()


class Contexts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        first = Context("python", os.getcwd(), preloads="EMBERBOX_PRELOAD" in os.environ)
        self.by_id = {first.about["id"]: first}
        self._named = {"python": first.about["id"]}

    def create(self, language: str, cwd: str) -> Context:
        if len(self.by_id) >= _CONTEXT_LIMIT:
            raise RefusedError(429, f"A sandbox can have {_CONTEXT_LIMIT} contexts. Remove one.")
        if not os.path.isdir(cwd):
            raise RefusedError(400, f"There is no directory {cwd}.")
        context = Context(language, cwd)
        self.by_id[context.about["id"]] = context
        return context

    def get(self, id: str) -> Context:
        if id not in self.by_id:
            raise RefusedError(404, f"There is no context {id}.")
        return self.by_id[id]

    def named(self, language: str, name: str) -> Context:
        """Each language has a default context, and Emberbox's SDK can name others."""
        if (key := language + name) not in self._named or self._named[key] not in self.by_id:
            with self._lock:
                if self._named.get(key) not in self.by_id:
                    self._named[key] = self.create(language, os.getcwd()).about["id"]
        return self.by_id[self._named[key]]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    contexts: Contexts

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 <= length <= _BODY_LIMIT or "Transfer-Encoding" in self.headers:
                raise RefusedError(413, f"Give a Content-Length of up to {_BODY_LIMIT} bytes.")
            self._route(json.loads(self.rfile.read(length) or "{}"))
        except RefusedError as refusal:
            self._answer(*refusal.args)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            self._answer(400, f"The request is malformed: {error!r}")

    do_GET = do_DELETE = do_POST  # noqa: N815

    def log_message(self, *_: object) -> None:
        return

    def _route(self, body: Json) -> None:
        language = (body.get("language") or "python").lower()
        language, contexts = _ALIASES.get(language, language), self.contexts
        route, parts = f"{self.command} {self.path}", self.path.split("/")
        if route == "POST /execute":
            id, env = (
                body.get("context_id"),
                {str(k): str(v) for k, v in (body.get("env_vars") or {}).items()},
            )
            context = (
                contexts.get(id)
                if id
                else contexts.named(language, f"/{body['name']}" if body.get("name") else "")
            )
            self._stream(context.execute(str(body["code"]), env, self._has_left))
        elif route == "GET /health":
            self._answer(200, "OK")
        elif route == "GET /contexts":
            self._answer(200, [each.about for each in list(contexts.by_id.values())])
        elif route == "POST /contexts":
            self._answer(200, contexts.create(language, body.get("cwd") or os.getcwd()).about)
        elif route.startswith("POST /contexts/") and parts[3:] == ["restart"]:
            contexts.get(parts[2]).restart()
            self._answer(200, {})
        elif route.startswith("DELETE /contexts/") and len(parts) == 3:
            contexts.by_id.pop(contexts.get(parts[2]).about["id"]).remove()
            self._answer(200, {})
        else:
            raise RefusedError(404, f"There is no {route}.")

    def _answer(self, status: int, content: object) -> None:
        """The connection ends, so that no body is ever taken for a request that needs another token."""
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(content, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, events: Iterator[Json]) -> None:
        """Every event is taken, even after the client has left, so that the kernel comes to rest."""
        is_chunked = self.request_version == "HTTP/1.1"
        self._write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nX-Accel-Buffering: no\r\n"
            + b"Transfer-Encoding: chunked\r\n" * is_chunked
            + b"\r\n"
        )
        for event in events:
            line = json.dumps(event).encode() + b"\n"
            self._write(b"%x\r\n%s\r\n" % (len(line), line) if is_chunked else line)
        self._write(b"0\r\n\r\n" if is_chunked else b'{"type": "end"}\n')

    def _write(self, data: bytes) -> None:
        with suppress(OSError):
            self.wfile.write(data)

    def _has_left(self) -> bool:
        return bool(select.select([self.connection], [], [], 0)[0])


class Server(ThreadingHTTPServer):
    # HTTPServer's own would look up the host's name.
    server_bind = TCPServer.server_bind
    request_queue_size = 128


def _kernel_for(language: str) -> str:
    specs = {
        name: each["spec"]["language"].lower() for name, each in KernelSpecManager().get_all_specs().items()
    }
    if language not in specs.values():
        known = ", ".join(sorted(set(specs.values()))) or "none"
        raise RefusedError(400, f"The sandbox has no Jupyter kernel for {language}. It has: {known}.")
    return (
        "python3"
        if specs.get("python3") == language
        else min(name for name in specs if specs[name] == language)
    )


def _event(kind: str, content: Json) -> "Json | None":
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        trace = "\n".join(content["traceback"])
        return {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": trace}
    if kind not in ("execute_result", "display_data"):
        return None
    result = {_FORMATS[name]: value for name, value in content["data"].items() if name in _FORMATS}
    text = result.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        # As on E2B, a string shows without its quotes.
        result["text"] = text[1:-1]
    extra = {name: value for name, value in content["data"].items() if name not in _FORMATS}
    return {"type": "result", "is_main_result": kind == "execute_result", "extra": extra, **result}


if __name__ == "__main__":
    Handler.contexts = Contexts()
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
