"""What stands between a node and a real registry, all on loopback: a CDN, a token server and HTTP proxies."""

import base64
import http.client
import json
import select
import signal
import socket
import socketserver
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from emberbox_local.downloads.cache import cached
from emberbox_local.ports import is_listening
from emberbox_local.shell import run
from emberbox_node.certificates import Credential
from tests.support.images import PASSWORD, USER

ADDRESS = "127.0.0.2"
REFRESH_TOKEN = "a-refresh-token"


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class Front(ThreadingHTTPServer):
    """Passes requests on to the registry, unless `intercept` returns a status and headers."""

    def __init__(self, cluster_dir, names=()):
        super().__init__((ADDRESS, 0), _Passing)
        self.cluster_dir, self.seen, self.intercept = cluster_dir, [], lambda request: None
        if names:
            identity = cluster_dir.authority("fronts").server(names[0], names)
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(
                identity / "tls.crt", identity / "tls.key"
            )
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def take(self):
        """The requests for manifests and tokens since the last call."""
        seen, self.seen = self.seen, []
        return [method if "/manifests/" in path else "token" for method, path in seen if _matters(path)]

    def handle_error(self, *_):
        """A client may refuse the certificate."""


def _matters(path):
    return "/manifests/" in path or path.startswith("/token")


class _Passing(BaseHTTPRequestHandler):
    def handle(self):
        # An insecure registry is tried with TLS first.
        if isinstance(self.request, ssl.SSLSocket) or self.request.recv(1, socket.MSG_PEEK).isalpha():
            super().handle()

    def answer(self):
        self.server.seen.append((self.command, self.path))
        if own := self.server.intercept(self):
            (status, headers), body = own, b""
        elif self.path.startswith("/token"):
            status, headers, body = self.token()
        else:
            real = http.client.HTTPConnection("127.0.0.1", self.server.cluster_dir.ports["registry"])
            passed = {name: ",".join(self.headers.get_all(name, [])) for name in ("Accept", "Authorization")}
            real.request(self.command, self.path, headers=passed)
            response = real.getresponse()
            status, headers, body = response.status, dict(response.getheaders()), response.read()
            real.close()
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_POST = answer  # noqa: N815

    def token(self):
        """Anyone may pull from under public/."""
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        fields = parse_qs(form or urlsplit(self.path).query)
        is_known = fields.get("refresh_token") == [REFRESH_TOKEN]
        is_known |= self.headers["Authorization"] == basic(f"{USER}:{PASSWORD}")
        if not is_known and (form or self.headers["Authorization"]):
            return 401, {}, b""
        _, name, _ = fields["scope"][0].split(":")
        actions = ["pull"] if is_known or name.startswith("public/") else []
        claims = {"iss": "front", "aud": fields["service"][0], "exp": int(time.time()) + 300}
        claims["access"] = [{"type": "repository", "name": name, "actions": actions}]
        token = _signed(self.server.cluster_dir.authority("fronts").certificate, claims)
        return 200, {}, json.dumps({"access_token" if form else "token": token}).encode()

    def log_message(self, *_):
        pass


def _signed(certificate, claims):
    def encoded(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    signer = Credential.read(certificate.read_bytes(), certificate.with_suffix(".key").read_bytes())
    chain = [base64.b64encode(signer.certificate.public_bytes(serialization.Encoding.DER)).decode()]
    text = b".".join(encoded(json.dumps(each).encode()) for each in ({"alg": "ES256", "x5c": chain}, claims))
    numbers = utils.decode_dss_signature(signer.key.sign(text, ec.ECDSA(hashes.SHA256())))
    return b".".join((text, encoded(b"".join(each.to_bytes(32) for each in numbers)))).decode()


def token_settings(cluster_dir, realm):
    """Those with which the real registry demands a front's tokens."""
    settings = {"REALM": realm, "SERVICE": "test", "ISSUER": "front"}
    settings["ROOTCERTBUNDLE"] = str(cluster_dir.authority("fronts").certificate)
    return {f"REGISTRY_AUTH_TOKEN_{name}": value for name, value in settings.items()}


class NamingProxy(socketserver.ThreadingTCPServer):
    """An HTTP proxy for which every name is a front's. With `status` set, it answers that instead."""

    daemon_threads = True

    def __init__(self, identity=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.asked, self.status = set(), None
        self.url = f"http{'s' if identity else ''}://127.0.0.1:{self.server_address[1]}"
        if identity:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(
                identity / "tls.crt", identity / "tls.key"
            )
            self.socket = context.wrap_socket(self.socket, server_side=True)


class _Tunnel(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        request, *_ = iter(self.rfile.readline, b"\r\n")
        host, _, port = request.split()[1].decode().rpartition(":")
        self.server.asked.add(host)
        self.wfile.write(b"HTTP/1.1 %d Answer\r\n\r\n" % (self.server.status or 200))
        if not self.server.status:
            with socket.create_connection((ADDRESS, int(port))) as far, suppress(OSError):
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)


@contextmanager
def tinyproxy(cluster_dir, user, password, connect_port):
    """A real proxy that demands a login, and tunnels to one port only. Yield its port."""

    def fill(result, scratch):
        run("apt-get", "download", "tinyproxy-bin", cwd=scratch)
        run("dpkg", "--extract", next(scratch.glob("*.deb")), scratch)
        (scratch / "usr/bin/tinyproxy").rename(result / "tinyproxy")

    program, daemon = (
        cached("tinyproxy", "Fetching tinyproxy", fill) / "tinyproxy",
        cluster_dir.daemon("proxy"),
    )
    port, config = cluster_dir.ports.claim("proxy"), cluster_dir.path / "tinyproxy.conf"
    config.write_text(
        f"Listen 127.0.0.1\nPort {port}\nBasicAuth {user} {password}\nConnectPort {connect_port}\n"
    )
    daemon.start(program, "-d", "-c", config)
    try:
        daemon.wait_until_ready(lambda: is_listening(port), 30)
        yield port
    finally:
        daemon.stop(signal.SIGKILL)
