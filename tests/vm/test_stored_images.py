"""A large image that real guests read from the bucket, and that is converted again when that fails too."""

from unittest import mock

import pytest

from emberbox_local import system
from emberbox_node.bucket.client import Bucket, BucketSettings
from tests.support import plugin
from tests.support.buckets import objects_of, parked
from tests.support.clusters import running_cluster
from tests.support.images import LOGIN, behind_a_password, registry_stopped
from tests.support.moves import cordoned, drain
from tests.support.nodes import reconfigure_emulated
from tests.support.tenant import Tenant, condition
from tests.support.waiting import eventually
from tests.vm.conftest import TIMEOUT
from tests.vm.test_on_demand import FILES, chunks_on, push, read, sums

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

NAMES = " ".join(map(str, range(len(FILES))))


def test_a_guest_outlasts_every_copy_of_its_image(workspace):
    with (
        mock.patch.object(system, "why_not_native", return_value="the test changes its node"),
        running_cluster(workspace / "stored-images", bucket=True) as cluster,
    ):
        tenant, (node,) = Tenant(cluster.dir, cluster.control_plane, TIMEOUT), cluster.nodes
        bucket, source = Bucket(BucketSettings(**cluster.bucket.settings())), push(cluster)

        def drop_image():
            eventually(lambda: plugin.run(tenant, "gc") and not node.run(f"ls {node.store}/shared"), TIMEOUT)

        tenant.apply(LOGIN)
        tenant.sandbox("converter", source, state="Stopped")
        eventually(lambda: objects_of(bucket, tenant, "images"), TIMEOUT)
        tenant.sdk("converter").delete()
        packs = [each.path for each in objects_of(bucket, tenant, "packs") if each.size > 7 << 20]
        reconfigure_emulated(
            node, images={"fillAfter": 3600}, upkeep={"grace": 0}, timeouts={"longestRetry": 5, "boot": 300}
        )
        drop_image()

        with registry_stopped(cluster):
            guest = tenant.sandbox("dev", source, imagePullSecrets=[{"name": "login"}])
            assert (read(guest, 0), chunks_on(node) < 32 * len(FILES) / 4) == (sums(0), True)
            guest.remember("value", "kept")
            tenant.sdk("dev").pause(durable=True)
            with cordoned(tenant, node.name):
                drain(tenant, node)
                parked(tenant, "dev")
                drop_image()
            tenant.set_state("dev", "Running")
            assert (guest.recall("value"), read(guest, 1)) == ("kept", sums(1))
            assert chunks_on(node) < 32 * len(FILES) / 4

            for path in packs:
                bucket.put(path, bucket.get(path)[::-1])
            tenant.sdk("dev").spawn(f"sleep 2; cd /data; md5sum {NAMES} > /part; mv /part /sums")
            eventually(
                lambda: "is damaged" in condition(tenant.get("dev"), "Ready").get("message", ""), TIMEOUT
            )
            # Straight from no registry to one that wants the login.
            with behind_a_password(cluster.dir, cluster.registry):
                tenant.wait("dev", "Running")
                assert eventually(lambda: guest.cat("/sums"), TIMEOUT).split()[::2] == sums(
                    *range(len(FILES))
                )
            cluster.registry.daemon.stop()
        assert "I/O error" not in guest.sh("dmesg")
