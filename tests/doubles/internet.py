"""Hosts in the documentation ranges, and a resolver for them, all in one network namespace.

Usage: internet.py LOG

Each thing that reaches it is a line of LOG. Port 7000 echoes, over TCP and UDP. Port 80 answers with the
address that was dialled, and to /drip for ever. Port 443 answers any bytes with the address and their count.
"""

import socket
import struct
import sys
import threading
import time

NAMES = {
    "a.example.com": "203.0.113.10",
    "b.example.com": "203.0.113.20",
    "deep.down.wild.example": "203.0.113.30",
    "api.example.com": "203.0.113.50",
    "other.example.com": "203.0.113.50",
    "bad.example.com": "203.0.113.51",
    "inside.example.com": "198.51.100.7",
    "node.example.com": "192.0.2.1",
}
RESOLVER = "192.0.2.2"
DENIED_BY_NODE = "198.51.100.0/24"
WIRING = """
    ip link add to-world type veth peer name to-node netns {world}
    ip address add 192.0.2.1/30 dev to-world
    ip link set to-world up
    ip route add 203.0.113.0/24 via 192.0.2.2
    ip route add 198.51.100.0/24 via 192.0.2.2
    nsenter --net={world} sh -ec '
        ip link set lo up
        ip address add 192.0.2.2/30 dev to-node
        ip link set to-node up
        ip route add local 203.0.113.0/24 dev lo
        ip route add local 198.51.100.0/24 dev lo'
"""
"""A script for the node. The world has no route back but to the node's own address."""
IP_PKTINFO = 8


def log(line):
    with open(sys.argv[1], "a") as file:
        file.write(line + "\n")


def resolve(query):
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode(errors="replace"))
        at += 1 + length
    name, kind = ".".join(labels), int.from_bytes(query[at + 1 : at + 3])
    log(f"dns {name} {kind}")
    data = {1: socket.inet_aton(NAMES.get(name, "0.0.0.0")), 16: b"\x05hello"}.get(kind)
    record = struct.pack("!HHHIH", 0xC00C, kind, 1, 60, len(data)) + data if data and name in NAMES else b""
    flags = 0x8180 if name in NAMES else 0x8183
    return query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + query[12 : at + 5] + record


def converse(connection):
    address, port = connection.getsockname()
    log(f"tcp {address}:{port} from {connection.getpeername()[0]}")
    with connection:
        while data := connection.recv(65536):
            if port == 7000:
                connection.sendall(data)
            elif port == 53:
                connection.sendall(len(answer := resolve(data[2:])).to_bytes(2) + answer)
            elif port == 443:
                return connection.sendall(f"{address} got {len(data)}\n".encode())
            else:
                connection.sendall(f"HTTP/1.0 200 OK\r\n\r\n{address}\n".encode())
                while data.startswith(b"GET /drip"):
                    connection.sendall(b"drip\n")
                    time.sleep(0.2)
                return connection.sendall(bytes(1 << 20) * data.startswith(b"GET /mib"))
    return None


def serve_tcp(listener):
    while True:
        threading.Thread(target=converse, args=(listener.accept()[0],)).start()


def serve_udp(listener):
    listener.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
    while True:
        data, ((_, _, about),), _, sender = listener.recvmsg(65536, 64)
        port, dialled = listener.getsockname()[1], about[8:12]
        log(f"udp {socket.inet_ntoa(dialled)}:{port} from {sender[0]}")
        source = (socket.IPPROTO_IP, IP_PKTINFO, bytes(4) + dialled + bytes(4))
        listener.sendmsg([resolve(data) if port == 53 else data], [source], 0, sender)


if __name__ == "__main__":
    threading.excepthook = lambda _: None
    for port in (53, 80, 443, 7000):
        threading.Thread(target=serve_tcp, args=(socket.create_server(("", port), reuse_port=True),)).start()
    for port in (53, 7000):
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.bind(("", port))
        threading.Thread(target=serve_udp, args=(datagrams,)).start()
    log("ready")
    threading.Event().wait()
