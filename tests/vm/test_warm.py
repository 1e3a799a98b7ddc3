"""Warm guests, on real Firecracker."""

import time

from tests.support.nodes import restart_agent
from tests.support.tenant import manifest
from tests.support.waiting import eventually
from tests.vm.conftest import TIMEOUT

OPEN, CLOSED = "203.0.113.40", "203.0.113.20"


def warm_disks(node):
    return set(node.run(f"stat -c %i {node.store}/scratch/warm-*/disk 2>/dev/null; true").split())


def test_ten_claims_are_each_their_own_and_send_nothing_before_their_rules(scene):
    tenant, source, world = scene
    node, egress = world.node, {"egress": {"allowOut": [OPEN]}}
    knock = f"while :; do for to in {OPEN} {CLOSED}; do echo | nc $to 7000; done; sleep 1; done"
    tenant.sandbox("source", source, command=["sh", "-c", knock]).write("value", "kept")
    eventually(lambda: any(CLOSED in each for each in world.seen()))
    tenant.set_state("source", "Paused")
    world.seen()
    tenant.apply(manifest("Checkpoint", "warm", source={"sandbox": "source"}, warm=2))
    eventually(lambda: len(warm_disks(node)) == 2, TIMEOUT)
    assert world.seen() == []

    found = []
    for name in (f"claim-{number}" for number in range(10)):
        # They are made one at a time, so the first is ready once the second is there.
        waiting = eventually(lambda: len(disks := warm_disks(node)) == 2 and disks, TIMEOUT)
        guest = tenant.sandbox(name, {"checkpoint": "warm"}, network=egress)
        about, began = tenant.get(name), time.time()
        look = "date +%s; hostname; cat /etc/hostname /value /run/emberbox/identity; "
        look += "head -c 16 /dev/urandom | md5sum"
        now, *told, random, _ = guest.sh(look).split()
        assert told == [name, name, "kept", f"name={name}", f"id={about['status']['id']}", "index=0"]
        assert began - 3 < int(now) < time.time() + 1
        assert (
            node.run(f"stat -c %i {node.store}/sandboxes/{about['metadata']['uid']}/disk.ext4").strip()
            in waiting
        )
        found.append(random)
        if len(found) < 10:
            tenant.sdk(name).delete()
    assert len(set(found)) == 10
    seen = eventually(world.seen)
    assert ({each.split()[1] for each in seen}) == {f"{OPEN}:7000"}

    guest.remember("value", "own")
    restart_agent(node)
    tenant.set_state(name, "Paused")
    tenant.set_state(name, "Running")
    assert (guest.recall("value"), guest.read("value")) == ("own", "kept")
    tenant.patch("warm", kind="checkpoint", warm=0)
    eventually(lambda: not warm_disks(node), TIMEOUT)
