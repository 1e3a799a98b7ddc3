"""Looking at a node from the outside."""

import json
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

from emberbox_local.downloads import debian, firecracker
from emberbox_local.nodes.native import NativeNode

EMULATED_CONTROL = Path("/run")
"""The control directory of `doubles/supervisor.py`, on an emulated node."""
PACEMAKER_INTERRUPTS = "grep $(basename /sys/bus/virtio/drivers/virtio_rng/virtio*)-input /proc/interrupts"


def leftovers(node):
    """All that the node holds for any sandbox or checkpoint, apart from what they share."""
    listing = node.run(f"""
        cd {shlex.quote(str(node.store))}
        find sandboxes pins checkpoints scratch -mindepth 1 -maxdepth 1 ! -name initramfs ! -name 'warm-*'
        find jails -mindepth 2 -maxdepth 2 ! -name 'spare-*'
        for cgroup in $(find /sys/fs/cgroup/{node.cgroup} -mindepth 1 -type d 2>/dev/null); do
            case $cgroup in */spare-*) [ -d jails/firecracker/${{cgroup##*/}} ] && continue; esac
            echo $cgroup
        done""")
    return listing.split() + [f"process {pid}" for pid in node.vmm_pids()]


def spares(node):
    return sorted(
        name
        for name in node.run(f"ls {node.store}/jails/firecracker || true").split()
        if name.startswith("spare-")
    )


def cgroup_of(node, pid):
    return node.run(f"echo /sys/fs/cgroup$(cut -d: -f3 /proc/{pid}/cgroup)").strip()


def agent_pid(node):
    """A native agent is the last of the processes that its command line led to."""
    if isinstance(node, NativeNode):
        return int(node.run(f"pgrep -nf -- '-m [e]mberbox_agent {node.directory}/'"))
    return int(node.run(f"cat {EMULATED_CONTROL}/pid 2>/dev/null || cat /run/agent.pid"))


@contextmanager
def agent_away(node):
    """The agent is killed before the block, and a new one answers after it."""
    is_native, control = isinstance(node, NativeNode), getattr(node, "control", EMULATED_CONTROL)
    if is_native:
        node.daemon.stop(signal.SIGKILL)
    else:
        node.run(f"touch {control}/hold; kill -KILL $(cat {control}/pid)")
    try:
        yield
    finally:
        if is_native:
            node.start(firecracker.find().directory, debian.files())
        else:
            node.run(f"rm {control}/hold")
        node.wait_for_agent()


def restart_agent(node):
    with agent_away(node):
        pass


def reconfigure_emulated(node, host=None, **settings):
    """Restart an emulated node's agent with these settings changed, or as another host."""
    path = "/etc/emberbox/agent.json"
    files = {path: json.loads(node.run(f"cat {path}")) | settings, EMULATED_CONTROL / "host": host or {}}
    with agent_away(node):
        for name, content in files.items():
            node.run(f"printf %s {shlex.quote(json.dumps(content))} > {name}")


@contextmanager
def agents_frozen(nodes):
    """For agents under `doubles/supervisor.py`. What they are asked within the block is answered after it."""
    for node in nodes:
        node.run(f"kill -STOP $(cat {node.control}/pid)")
    try:
        yield
    finally:
        for node in nodes:
            node.run(f"kill -CONT $(cat {node.control}/pid)")


def checkpoint_directory(node, id):
    return node.store / "checkpoints" / id


def manifest(node, id):
    return json.loads(node.run(f"cat {checkpoint_directory(node, id)}/manifest.json"))


def flip_byte(node, path, offset=0):
    """Doing it again puts the byte back."""
    path = shlex.quote(str(path))
    node.run(f"""
        mode=$(stat -c %a {path}); chmod u+w {path}
        byte=$(od -An -tu1 -j{offset} -N1 {path})
        printf "\\\\$(printf %o $((byte ^ 1)))" | dd of={path} bs=1 seek={offset} conv=notrunc 2>/dev/null
        chmod $mode {path}""")
