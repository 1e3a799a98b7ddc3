"""Usage: ROOTFS BLOBS MAX_SIZE MAX_FILES [LAYER...]. The layers are gzip files, and are destroyed.

Each layer is read twice. Its headers say which files remain and where each goes, so the limits are checked
before a byte is written, and what a later layer removes is never written.
"""

import resource
import sys
from pathlib import Path

from emberbox_agent.images.conversion import layers, reflinks, writer
from emberbox_agent.images.conversion.erofs import BLOCK
from emberbox_agent.images.conversion.errors import TOO_LARGE, ConversionError
from emberbox_agent.images.conversion.placement import Placement
from emberbox_agent.images.conversion.stream import HashedStream
from emberbox_agent.images.conversion.tree import Tree

_MEMORY, _MEMORY_FOR_A_FILE = 256 << 20, 1 << 10


def convert(rootfs: Path, max_size: int, max_files: int, paths: list[Path]) -> None:
    tree, digests = Tree(max_size, max_files), []
    for number, path in enumerate(paths):
        with path.open("rb") as file:
            tree.apply(layers.entries(stream := HashedStream(file), number))
            digests.append(stream.digest())
    placement = Placement(tree.root)
    if placement.blocks * BLOCK > max_size:
        raise ConversionError(TOO_LARGE)
    with rootfs.open("xb") as output:
        writer.write_metadata(output.fileno(), placement)
        writer.write_origins(output.fileno(), placement, digests)
        writer.write_files(output.fileno(), placement, paths)


def main(rootfs: str, blobs: str, max_size: str, max_files: str, *paths: str) -> str | None:
    """Return why it failed."""
    # Names and extended attributes are held in memory, and a small layer can have gigabytes of them.
    memory = _MEMORY + int(max_files) * _MEMORY_FOR_A_FILE
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    try:
        convert(Path(rootfs), int(max_size), int(max_files), list(map(Path, paths)))
        reflinks.share(Path(rootfs), Path(blobs).glob("*/rootfs"))
    except ConversionError as error:
        return str(error)
    except MemoryError:
        return "its names and attributes take more memory than images.maxFiles allows for"
    except OSError as error:
        return error.strerror
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
