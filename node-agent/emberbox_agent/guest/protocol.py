"""The agent's half of `node-agent/guest/init/protocol.h`, which explains each message."""

from enum import IntEnum, IntFlag
from struct import Struct

VERSION = 1
VSOCK_PORT = 1024
PAYLOAD_LIMIT = 1 << 20
CHUNK_LIMIT = 256 << 10
KEPT_OUTPUT = 2 * CHUNK_LIMIT


class Op(IntEnum):
    HELLO = 1
    RENEW = 2
    READ_FILE = 3
    WRITE_FILE = 4
    SPAWN = 5
    READ = 6
    WRITE = 7
    SIGNAL = 8
    RESIZE = 9
    RELEASE = 10
    LIST = 11
    SHUTDOWN = 12
    HOLD = 13
    HAS = 14


class InitFeature(IntEnum):
    NULL_INPUT = 1


class SpawnFlag(IntFlag):
    STDIN = 1
    TERMINAL = 2
    HELD = 4
    MERGED = 8
    MAKE_DIRECTORY = 16
    MAY_BE_INIT = 32


class Until(IntEnum):
    NOW = 0
    OUTPUT_OR_END = 1
    EXIT = 2


class StateFlag(IntFlag):
    ENDED = 1
    TIMED_OUT = 2
    TERMINAL = 4
    SHUT_DOWN = 8


PROCESS_LIMIT = 1024

U32 = Struct("<I")
U64 = Struct("<Q")
HEADER = Struct("<II")
RENEW = Struct("<Q64s")
WRITE_FILE = Struct("<IIII")
SPAWN = Struct("<QQIIIHHIII128s")
HOLD = Struct("<QI")
READ = Struct("<QQQQQI")
READ_REPLY = Struct("<IIQQII")
LIST_ENTRY = Struct("<QQIII128s")
WRITE = Struct("<QQI")
SIGNAL = Struct("<QI")
RESIZE = Struct("<QHH")


def strings(*texts: str) -> bytes:
    return b"".join(text.encode() + b"\0" for text in texts)
