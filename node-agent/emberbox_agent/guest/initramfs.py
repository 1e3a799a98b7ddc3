"""The archive that a guest boots from: our init, and the kernel modules that it needs."""

import stat
from pathlib import Path

INIT = Path(__file__).with_name("bin") / "init"


def build(modules: Path) -> bytes:
    """Return a cpio archive in the "newc" format. The same inputs give the same bytes."""
    entries = [("init", stat.S_IFREG | 0o755, INIT.read_bytes()), ("modules", stat.S_IFDIR | 0o755, b"")]
    for path in sorted(modules.rglob("*")):
        mode, content = (
            (stat.S_IFDIR | 0o755, b"") if path.is_dir() else (stat.S_IFREG | 0o644, path.read_bytes())
        )
        entries.append((f"modules/{path.relative_to(modules)}", mode, content))
    entries.append(("TRAILER!!!", 0, b""))
    archive = b""
    for inode, (name, mode, content) in enumerate(entries, start=1):
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = b"070701" + b"%08X" * len(fields) % fields + name.encode() + b"\0"
        archive += _padded(header) + _padded(content)
    return archive


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
