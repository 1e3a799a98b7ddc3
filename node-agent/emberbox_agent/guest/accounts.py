"""Resolves a user against the guest's own passwd and group files."""

from dataclasses import dataclass

from emberbox_agent.guest import files
from emberbox_agent.guest.channel import Channel, GuestError

_ID_LIMIT = 2**32 - 1
_GROUP_LIMIT = 1024


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


ROOT = Account(0, 0, (), "/root")


async def look_up(channel: Channel, user: str) -> Account:
    if not user:
        return ROOT
    passwd = await files.read_start(channel, "/etc/passwd")
    return resolve(user, passwd, await files.read_start(channel, "/etc/group"))


def resolve(user: str, passwd: bytes, group: bytes) -> Account:
    """`user` is a name or a number, and may end in `:group`, as in a Dockerfile."""
    name, _, group_name = user.partition(":")
    users = [row for row in _rows(passwd, 6) if _is_id(row[2]) and _is_id(row[3])]
    groups = [row for row in _rows(group, 4) if _is_id(row[2])]

    entry = next((row for row in users if name in (row[0], row[2])), None)
    if entry is None and user == "root":
        return ROOT
    if entry is None and not _is_id(name):
        raise GuestError(f"the user {name!r} is not in the guest's /etc/passwd")
    name, _, uid, gid, _, home = entry or ["", "", name, "0", "", "/"]
    if group_name:
        gid = next((row[2] for row in groups if row[0] == group_name), group_name)
        if not _is_id(gid):
            raise GuestError(f"the group {group_name!r} is not in the guest's /etc/group")
        return Account(int(uid), int(gid), (), home)
    memberships = [int(row[2]) for row in groups if name and name in row[3].split(",")]
    return Account(int(uid), int(gid), tuple(memberships[:_GROUP_LIMIT]), home)


def _rows(content: bytes, width: int) -> list[list[str]]:
    rows = (line.split(":") for line in content.decode(errors="replace").replace("\0", "").splitlines())
    return [row[:width] for row in rows if len(row) >= width]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < _ID_LIMIT
