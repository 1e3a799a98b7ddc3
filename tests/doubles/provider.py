"""An API on HTTPS and plain HTTP, much like a model's provider or a Git host.

Usage: provider.py DIRECTORY GOOD_ADDRESS BAD_ADDRESS [TLS_PORT PLAIN_PORT]

The directory has `good.pem` and `bad.pem`, and any repositories. Each request becomes a line of JSON in its
`requests.log`. Paths that are not listed in `Handler.answer` get the request back as JSON.
"""

import base64
import gzip
import hashlib
import http.server
import io
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

DIRECTORY = Path(sys.argv[1]) if __name__ == "__main__" else None
WHEEL = "greeting-1.0-py3-none-any.whl"
COMPLETION = {"id": "1", "created": 0, "model": "small-1", "object": "chat.completion"}
MESSAGE = {"id": "1", "type": "message", "role": "assistant", "model": "small-1", "content": []}


def wheel():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("greeting.py", "")
        about = "greeting-1.0.dist-info"
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")
    return content.getvalue()


def frame(first_byte, payload):
    return bytes([first_byte, len(payload)]) + payload


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def pieces(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            while length := int(self.rfile.readline(), 16):
                yield self.rfile.read(length + 2)[:-2]
            self.rfile.readline()
        left = int(self.headers.get("Content-Length", 0))
        while left and (piece := self.rfile.read(min(left, 1 << 16))):
            left -= len(piece)
            yield piece

    def serve(self):
        if self.path == "/early":
            self.close_connection = True
            return self.reply(b"too large", 413)
        digest, body = hashlib.sha256(), b""
        for piece in self.pieces():
            digest.update(piece)
            body += piece if len(body) < 1 << 20 else b""
        seen = {
            "method": self.command,
            "path": self.path,
            "headers": {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers},
            "body": body[:1000].decode("latin-1"),
            "sha256": digest.hexdigest(),
            "port": self.client_address[1],
        }
        if self.path != "/quiet":
            with (DIRECTORY / "requests.log").open("a") as log:
                print(json.dumps(seen), file=log)
        return self.answer(self.path.partition("?")[0], body, json.dumps(seen).encode())

    def answer(self, path, body, echo):
        secret = self.headers.get("Authorization", "").encode()
        match path.split("/")[1:]:
            case ["quiet"]:
                self.reply(b"ok")
            case ["git" | "simple" | "files", *_] if not secret:
                self.reply(b"", 401, {"WWW-Authenticate": 'Basic realm="test"'})
            case ["git", *_]:
                self.git(body)
            case ["simple", *_]:
                self.reply(
                    f'<a href="/files/{WHEEL}">{WHEEL}</a>'.encode(), 200, {"Content-Type": "text/html"}
                )
            case ["files", _]:
                self.reply(wheel())
            case ["v1", "chat", "completions"]:
                deltas = ({"choices": [{"index": 0, "delta": {"content": each}}]} for each in ("he", "llo"))
                events = [f"data: {json.dumps(COMPLETION | each)}\n\n" for each in deltas]
                self.stream(each.encode() for each in (*events, "data: [DONE]\n\n"))
            case ["v1", "messages"]:
                self.reply(json.dumps(MESSAGE | {"content": [{"type": "text", "text": "hello"}]}).encode())
            case ["redirect", host]:
                self.reply(b"", 302, {"Location": f"https://{host}/landed"})
            case ["encoded", encoding]:
                self.reply(
                    gzip.compress(echo[:9]) + gzip.compress(echo[9:]), 200, {"Content-Encoding": encoding}
                )
            case ["header"]:
                self.reply(b"", 200, {"X-Echo": secret.decode(), "Alt-Svc": 'h3=":443"'}, secret.decode())
            case ["drip"]:
                self.stream(time.sleep(0.002) or bytes([each]) for each in secret)
            case ["endless"]:
                self.stream(time.sleep(0.05) or b"data: more\n\n" for _ in iter(int, 1))
            case ["zeros", mib]:
                self.stream(bytes(1 << 20) for _ in range(int(mib)))
            case ["cut"]:
                self.close_connection = True
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nonly this")
            case ["garbage"]:
                self.close_connection = True
                self.wfile.write(b"%s\r\n\r\n" % secret)
            case ["hang-up"]:
                self.close_connection = True
                self.reply(b"bye")
            case ["socket"]:
                self.websocket(secret)
            case _:
                self.reply(echo)

    def reply(self, content, status=200, headers=None, phrase=None):
        self.send_response(status, phrase)
        for name, text in ({"Content-Type": "application/json"} | (headers or {})).items():
            self.send_header(name, text)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def stream(self, pieces):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
        self.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n")
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.wfile.flush()
        self.wfile.write(b"0\r\n\r\n")

    def git(self, body):
        path, _, query = self.path.removeprefix("/git").partition("?")
        variables = {
            "GIT_PROJECT_ROOT": str(DIRECTORY),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        ended = subprocess.run(["git", "http-backend"], input=body, env=os.environ | variables, stdout=-1)
        head, _, content = ended.stdout.partition(b"\r\n\r\n")
        self.reply(content, 200, dict(line.split(": ", 1) for line in head.decode().split("\r\n")))

    def websocket(self, secret):
        """Sends the secret in two frames, and then echoes short messages."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.close_connection, accept = True, base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept)
        self.wfile.write(frame(0x01, secret[:12]) + frame(0x80, secret[12:]))
        while not self.wfile.flush() and (head := self.rfile.read(6)):
            masked = self.rfile.read(head[1] & 0x7F)
            self.wfile.write(frame(head[0], bytes(each ^ head[2 + at % 4] for at, each in enumerate(masked))))


def serve(address, port, identity):
    listener = socket.create_server((address, port), reuse_port=True, backlog=128)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if identity:
        context.load_cert_chain(DIRECTORY / identity)

    def converse(connection, peer):
        with context.wrap_socket(connection, server_side=True) if identity else connection as stream:
            Handler(stream, peer, None)

    def accept():
        while True:
            threading.Thread(target=converse, args=listener.accept()).start()

    threading.Thread(target=accept).start()


if __name__ == "__main__":
    threading.excepthook = lambda _: None
    good, bad, *ports = sys.argv[2:]
    tls_port, plain_port = map(int, ports or (443, 80))
    serve(good, tls_port, "good.pem")
    serve(good, plain_port, None)
    serve(bad, tls_port, "bad.pem")
    (DIRECTORY / "requests.log").touch()
    threading.Event().wait()
