import hashlib
import time

import pytest

from emberbox_agent.errors import CorruptError
from emberbox_agent.store.blobs import Artifact
from emberbox_agent.store.scrub import Scrubber
from emberbox_agent.store.verified import VerifiedFiles

CONTENT = b"x" * (1 << 20)
ARTIFACT = Artifact(length=len(CONTENT), sha256=hashlib.sha256(CONTENT).hexdigest())


def test_it_finds_rot_that_left_no_trace_and_keeps_to_its_rate(tmp_path):
    path, verified = tmp_path / "file", VerifiedFiles()
    path.write_bytes(CONTENT[:-1] + b"?")
    verified.mark_verified(path)
    verified.verify_whole(path, ARTIFACT.length, ARTIFACT.sha256)

    began = time.monotonic()
    Scrubber(verified, bytes_per_second=4 << 20).whole(path, ARTIFACT)
    assert time.monotonic() - began >= 0.25
    with pytest.raises(CorruptError, match="does not match"):
        verified.verify_whole(path, ARTIFACT.length, ARTIFACT.sha256)
