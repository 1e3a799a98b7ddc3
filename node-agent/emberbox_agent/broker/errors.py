"""How a request ends early."""

import json
from http import HTTPStatus


class RefusedError(Exception):
    """The broker answers the request itself. The guest sees the message, so it never quotes a server."""

    def __init__(self, why: str, status: int = HTTPStatus.FORBIDDEN) -> None:
        super().__init__(why)
        self.status = status

    def page(self, as_json: bool) -> tuple[list[tuple[bytes, bytes]], bytes]:
        """Return the headers and the body. Git shows only plain text, and the clients of APIs only JSON."""
        text, kind = f"Emberbox: {self}", b"text/plain; charset=utf-8"
        if as_json:
            text, kind = json.dumps({"error": {"type": "emberbox", "message": text}}), b"application/json"
        body = f"{text}\n".encode(errors="replace")
        return [(b"content-type", kind), (b"content-length", b"%d" % len(body))], body
