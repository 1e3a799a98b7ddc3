import os
from contextlib import closing

import pytest

from emberbox_local import system
from tests.network.rig import Rig


@pytest.fixture
def new_rig(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root; tests/vm/test_network.py does not")
    system.require_tools()
    return lambda **settings: closing(Rig(tmp_path, **settings))


@pytest.fixture
def rig(new_rig):
    with new_rig() as rig:
        yield rig
