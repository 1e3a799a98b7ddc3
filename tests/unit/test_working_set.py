import mmap
import os

from emberbox_agent.store.extents import PAGE
from emberbox_agent.vmm import working_set


def test_it_has_the_pages_that_were_read_and_not_written_however_many_mappings_there_are(tmp_path):
    (path := tmp_path / "memory").write_bytes(b"a" * 40 * PAGE)
    with path.open("rb") as file:
        parts = [
            mmap.mmap(file.fileno(), 2 * PAGE, access=mmap.ACCESS_COPY, offset=page * PAGE)
            for page in range(0, 40, 4)
        ]
    for part in parts:
        part[PAGE] = part[0]
    read = [(page * PAGE, (page + 1) * PAGE) for page in range(0, 40, 4)]
    assert sorted(working_set.of(os.getpid(), 40 * PAGE)) == read
    assert len(working_set.of(os.getpid(), 6 * PAGE)) == 3
