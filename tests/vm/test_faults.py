"""Every step of pause and resume, broken on real Firecracker, around a value that lives only in RAM."""

import pytest

from tests.faults import MODES, sweep_pause_and_resume
from tests.support.nodes import leftovers
from tests.support.supervised import real_agent


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("modes", "only_critical"),
    [
        pytest.param(MODES, True, id="critical-steps"),
        *(pytest.param([mode], False, id=mode, marks=pytest.mark.long) for mode in MODES),
    ],
)
def test_pause_and_resume(workspace, modes, only_critical, record_property):
    name = "-".join(modes)
    with real_agent(workspace / f"faults-{name}") as agent:
        broken = sweep_pause_and_resume(agent, modes, only_critical)
        record_property(f"Steps of pause and resume broken with {name}, on real Firecracker:", len(broken))
        agent.delete(*agent.desired)
        assert leftovers(agent.node) == []
