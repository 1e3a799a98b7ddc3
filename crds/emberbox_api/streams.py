"""The WebSockets that the gateway carries between a client and an agent. Each joins one guest process.

The client sends an `OpenRequest`, and later any number of `Control`s. The agent sends `Notice`s: first that
the stream is open, and last how it ended. All of these are JSON, in text messages.

A binary message is a `FRAME`, of a stream and a byte offset, and then data. One with no data goes the other
way, and acknowledges all before its offset. Each side keeps what has not been acknowledged, and sends only so
much of it. So a slow reader slows the writer, and after any break a client can open the same id again and go
on exactly where it was.
"""

from enum import IntEnum, StrEnum
from struct import Struct
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from emberbox_api.schema import Model, Text
from emberbox_api.workload import Port, User, VariableName

MESSAGE_LIMIT = 1 << 20
STDIN_WINDOW = 1 << 20
"""The most input that may be unacknowledged."""
DATA_LIMIT = 256 << 10
"""The most data in one message. The agent sends no output while more than this is unacknowledged."""
FRAME = Struct("<BQ")
OFFSET_LIMIT = 1 << 62

TIMED_OUT = 124
AT_REST = "atRest"
"""The query parameter with which a download or a log may be served while the sandbox is not running."""
KEEP_MODE = 0xFFFF
"""As the mode of an uploaded file: keep the mode of the file that it replaces, or use 0644."""

ProcessId = Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
_Offset = Annotated[int, Field(ge=0, le=OFFSET_LIMIT)]
_Cells = Annotated[int, Field(ge=0, le=0xFFFF)]
_Path = Annotated[Text, Field(min_length=1, max_length=4095)]
_Id = Annotated[int, Field(ge=-1, lt=1 << 31)]
_MetadataName = Annotated[str, Field(max_length=246, pattern="^[!-<>-~]+$")]
_Signal = Annotated[int, Field(ge=1, le=64)]


class Subresource(StrEnum):
    EXEC = "exec"
    FILES = "files"
    PORT_FORWARD = "portforward"
    LOG = "log"


class Stream(IntEnum):
    STDIN = 0
    STDOUT = 1
    STDERR = 2


class _Request(Model):
    # An option that this agent does not know must fail, not be dropped.
    model_config = ConfigDict(extra="forbid")


class TerminalSize(_Request):
    rows: _Cells
    columns: _Cells


class Run(_Request):
    command: Annotated[list[Text], Field(min_length=1, max_length=4096)]
    stdin: bool = False
    terminal: TerminalSize | None = None
    timeout_seconds: Annotated[float, Field(gt=0, le=30 * 86400)] | None = None
    user: User | None = None
    working_dir: _Path | None = None
    env: dict[VariableName, Text] = Field(default_factory=dict)
    fallback: _Path | None = None
    """The program to run if the guest has no file where the command's first word points."""
    expand_home: bool = False
    """Whether a path that begins with `~` begins at the user's home."""
    tell_pid: bool = False
    built_in: Literal["sftp"] | Port | None = None
    """What runs in place of `command`, which only names it: an SFTP server, or a relay to this port."""


class ProcessControl(_Request):
    """Input, a resize or a signal for a process, by PID. The answer lists that process, if it exists."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    pid: int
    input: Annotated[bytes, Field(max_length=DATA_LIMIT)] = b""
    close_stdin: bool = False
    resize: TerminalSize | None = None
    signal: _Signal | None = None


class Transfer(_Request):
    """The files go on stdin or stdout, in the format of `emberbox/streams/tree.py`. Errors go on stderr."""

    path: _Path
    user: User | None = None
    expand_home: bool = False


class Verb(StrEnum):
    DESCRIBE = "describe"
    SET_ATTRIBUTES = "set-attributes"
    MAKE_DIRECTORY = "make-directory"
    MOVE = "move"
    REMOVE = "remove"
    SAMPLES = "samples"
    SET_METADATA = "set-metadata"
    WATCH = "watch"
    START_WATCHER = "start-watcher"
    DRAIN_WATCHER = "drain-watcher"
    END_WATCHER = "end-watcher"


class FileOp(Transfer):
    """A file operation. `node-agent/guest/tools` says what each prints. A failure exits with the errno."""

    verb: Verb
    path: _Path = "/"
    destination: _Path | None = None
    watcher: ProcessId | None = None
    metadata: dict[_MetadataName, Annotated[str, Field(pattern="^[ -~]*$")]] | None = None
    attributes: tuple[_Id, _Id, Annotated[int, Field(ge=-1, le=0o7777)]] | None = None
    """A uid, a gid and a mode. -1 leaves one as it is."""
    depth: Annotated[int, Field(ge=0, le=128)] = 0
    """How many levels to describe below the path. With any, a watch covers all of them."""


class Log(_Request):
    follow: bool = False
    console: bool = False
    network: bool = False
    previous: bool = False


class OpenRequest(_Request):
    """The first message. It has at most one action. With none, it attaches to the process with this id."""

    id: ProcessId
    """The client chooses it."""
    uid: str | None = None
    """The sandbox's UID, so that the request never reaches a later sandbox of the same name."""
    rewinds: int | None = None
    """As in `Opened`, so that a stream never goes on in another past."""
    owned: bool = False
    """Whether the process is hung up on when this client disconnects."""
    offsets: tuple[_Offset, _Offset] = (0, 0)
    """Where stdout and stderr begin."""

    run: Run | None = None
    signal: _Signal | None = None
    processes: bool | None = None
    control: ProcessControl | None = Field(default=None, alias="nudge")
    file_op: FileOp | None = Field(default=None, alias="errand")
    upload: Transfer | None = None
    download: Transfer | None = None
    port: Port | None = None
    log: Log | None = None


class Control(_Request):
    close_stdin: bool = False
    resize: TerminalSize | None = None
    leave: bool = False
    """The client is disconnecting on purpose, so the agent should not wait for it to return."""
    read_to_end: bool = False
    """With `leave`: its user has had all the output and the exit code, so the process can be forgotten."""


class Opened(Model):
    uid: str
    rewinds: int | None = None
    """How often the sandbox has been rewound."""
    is_at_rest: bool = False
    """It is served from what the sandbox has stored, so there is no process to attach to again."""
    input_offset: int = 0
    terminal: bool = False
    pid: int | None = None
    path: str | None = None
    """A transfer's path, made absolute."""


class Ended(Model):
    exit_code: int | None = None
    """As a shell would give it. None if the stream did not wait for an exit."""
    timed_out: bool = False


class Invocation(Model):
    """How a process was asked for."""

    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    working_dir: str | None = None


class ProcessInfo(Model):
    id: str
    pid: int
    command: str
    """The beginning of its command line."""
    terminal: bool
    exit_code: int | None = None
    invocation: Invocation | None = None
    """Only for one that was started with `tell_pid`, and only if `command` does not say it all."""


class Notice(Model):
    opened: Opened | None = None
    ended: Ended | None = None
    processes: list[ProcessInfo] | None = None
    error: str | None = None
    temporary: bool = False
    """Whether the process may be there to attach to later, as after a pause."""
    may_repeat: bool = False
    """The sandbox is moving. The same opening can be sent again, and starts nothing twice."""
