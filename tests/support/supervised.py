"""A real node, with real Firecracker, whose agent runs under `doubles/supervisor.py`."""

import signal
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest

from emberbox_local import system
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.downloads import debian, firecracker
from emberbox_local.nodes import emulated, native, node
from emberbox_local.registry import Registry
from tests.support.agent import Agent
from tests.support.nodes import EMULATED_CONTROL, PACEMAKER_INTERRUPTS
from tests.support.registry import start_with_busybox

SUPERVISOR = Path(__file__).resolve().parents[1] / "doubles/supervisor.py"


@contextmanager
def under_supervisor(module, control, also_share=()):
    """Nodes of this module's kind that start within the block run their agent under the supervisor."""

    def command(config):
        *python, _, _, _ = node.agent_command(config)
        return [*python, str(SUPERVISOR), str(control), str(config)]

    shared = [*node.python_path(), SUPERVISOR.parent, *also_share]
    with (
        mock.patch.object(module, "agent_command", command),
        mock.patch.object(emulated, "python_path", return_value=shared),
    ):
        yield


class Supervised:
    also_share = ()

    def boot(self):
        with under_supervisor(self.module, self.control, self.also_share):
            self.start(firecracker.find().directory, debian.files())
        self.wait_for_agent()


class SupervisedNative(Supervised, native.NativeNode):
    module = native

    @property
    def control(self):
        return self.directory


class SupervisedEmulated(Supervised, emulated.EmulatedNode):
    module = emulated
    control = EMULATED_CONTROL

    def cut_power(self):
        """What the node had not flushed to its disk is lost with its RAM."""
        self.daemon.stop(signal.SIGKILL)
        self.boot()

    def describe(self):
        """Asking wakes a node that stood still. Far fewer than four interrupts a second show that it did."""
        script = f"""
            echo "up $(cut -d' ' -f1 /proc/uptime) s; pacemaker: $({PACEMAKER_INTERRUPTS})"
            /busybox top -b -H -n 1 | head -n 15
            grep '' /proc/$(cat /run/pid)/task/*/wchan || true"""
        try:
            with mock.patch.object(emulated, "_SCRIPT_SECONDS", 30):
                return f"On the node:\n{self.run(script)}"
        except Exception as error:
            return f"The node does not answer: {error!r}"


@contextmanager
def real_agent(directory, emulate=False, also_share=()):
    cluster_dir = ClusterDir(directory)
    cluster_dir.create()
    # Making a spare would add steps at no fixed place.
    (directory / "agent-settings.json").write_text('{"spares": {"count": 0}}')
    registry = Registry(cluster_dir)
    if emulate or system.why_not_native() or not firecracker.find().may_run_natively:
        system.require_emulator()
        real = SupervisedEmulated(cluster_dir, 1, offline=True)
        real.also_share = also_share
    else:
        real = SupervisedNative(cluster_dir, 1)
    try:
        image = start_with_busybox(registry)
        real.boot()
        with closing(Agent(cluster_dir, real, image, memory_mib=128, timeout=300)) as agent:
            yield agent
    except (Exception, pytest.fail.Exception) as error:
        if isinstance(real, SupervisedEmulated):
            error.add_note(real.describe())
        raise
    finally:
        real.stop()
        real.purge()
        registry.daemon.stop()
