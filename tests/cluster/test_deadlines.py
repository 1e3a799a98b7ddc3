"""Expiry and waking, by manifest, plugin and SDK. `unit/test_deadlines.py` has the rules as tables."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest
from mcp import Client

from emberbox import ApiError, EmberboxError, Sandbox, mcp_server
from tests.support import plugin
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")]


def seconds_left(tenant, name):
    moment = tenant.get(name)["status"].get("expiresAt")
    return moment and (datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds()


def about(seconds):
    """A command may have taken a while since."""
    return pytest.approx(seconds - 7, abs=8)


def expire(tenant, name):
    tenant.sdk(name).set_timeout(0)
    return tenant.wait(name, "Expired")


def is_gone(tenant, name, kind="sandbox"):
    return name not in tenant.kubectl("get", kind, "-o", "jsonpath={.items[*].metadata.name}").split()


def test_it_is_paused_at_each_expiry_and_never_deleted(tenant):
    guest = tenant.sandbox("dev", ttl={"duration": "1h"})
    guest.remember("value", "kept")
    body = manifest(
        "Sandbox", "dev", source=BUSYBOX, resources=SMALL, state="Running", ttl={"duration": "1s"}
    )
    tenant.apply(body)
    first = tenant.wait("dev", "Expired")
    # As a GitOps tool does. It must not wake the sandbox.
    tenant.apply(body)
    assert (first["spec"]["state"], first["status"]["phase"]) == ("Running", "Paused")
    assert condition(first, "Ready")["status"] == "True"
    assert "kubectl sandbox resume" in plugin.attempt(tenant, "exec", "dev", "--", "true").stderr
    assert tenant.get("dev")["status"]["deadline"] == first["status"]["deadline"]

    tenant.sdk("dev").resume()
    eventually(lambda: tenant.wait("dev", "Expired")["status"]["expiresAt"] > first["status"]["expiresAt"])
    plugin.run(tenant, "resume", "dev", "--ttl", "900")
    assert (guest.recall("value"), seconds_left(tenant, "dev")) == ("kept", about(900))
    assert tenant.get("dev")["metadata"]["generation"] == first["metadata"]["generation"]
    assert [reason for reason, _ in tenant.events("dev")].count("Expired") == 2


def test_stop_delete_and_delete_after(tenant):
    ttls = {"stops": {"action": "Stop"}, "goes": {"action": "Delete"}, "lingers": {"deleteAfter": "2s"}}
    for name, ttl in ttls.items():
        tenant.sandbox(name, ttl=ttl).write("file", "kept")
    assert "deleted at" in condition(expire(tenant, "lingers"), "Ready")["message"]
    now = datetime.now(timezone(timedelta(hours=-7))).isoformat()
    tenant.kubectl("annotate", "sandbox", "goes", f"emberbox.dev/expires-at={now}")
    assert expire(tenant, "stops")["status"]["phase"] == "Stopped"
    tenant.sdk("stops").resume()
    assert (tenant.guest("stops").read("file"), seconds_left(tenant, "stops")) == ("kept", None)
    eventually(lambda: is_gone(tenant, "goes") and is_gone(tenant, "lingers"))
    assert "The action is Delete" in dict(tenant.events("goes"))["Expired"]


def test_timeout_replaces_and_refresh_only_extends(tenant):
    tenant.sandbox("dev")
    assert "has no deadline" in plugin.run(tenant, "refresh", "dev", "60")
    assert "expires at 20" in plugin.run(tenant, "timeout", "dev", "900")
    dev = tenant.sdk("dev")
    for move, seconds, left in [
        (dev.refresh, 60, 900),
        (dev.refresh, 2000, 2000),
        (dev.set_timeout, 100, 100),
    ]:
        move(seconds)
        assert seconds_left(tenant, "dev") == about(left)

    expire(tenant, "dev")
    with pytest.raises(ApiError, match="has expired, and only a running one"):
        dev.refresh(60)
    dev.resume()
    assert seconds_left(tenant, "dev") == about(300)
    dev.pause()
    with pytest.raises(ApiError, match="is Paused, so it has no deadline"):
        dev.set_timeout(60)


def test_commands_keep_it_from_being_idle(tenant):
    tenant.sandbox("dev", ttl={"idle": "2s"})
    until = time.monotonic() + 3
    while time.monotonic() < until:
        tenant.guest("dev").run("true")
    assert "expiresAt" not in tenant.get("dev")["status"]
    tenant.wait("dev", "Expired")
    tenant.sdk("dev").resume()
    assert [reason for reason, _ in tenant.events("dev")][:2] == ["Running", "Expired"]


def test_the_defaults_of_the_plugin_and_the_sdk_and_what_forks_get(tenant):
    small = {"image": BUSYBOX["image"], "config": tenant.config, **SMALL}
    dev, endless = Sandbox.create("dev", **small), Sandbox.create("endless", ttl=None, **small)
    assert (seconds_left(tenant, "dev"), seconds_left(tenant, "endless")) == (about(300), None)
    written = plugin.run(tenant, "start", "a", "--image=a", "--dry-run=client", "-o", "json")
    assert json.loads(written)["spec"]["ttl"] == {"defaultDuration": "300s"}

    tenant.patch("dev", ttl={"duration": "1h", "action": "Stop"})
    dev.set_timeout(50)
    forks = [*dev.fork(2), *dev.fork(ttl=200), *dev.fork(ttl=0), *endless.fork()]
    left = [seconds_left(tenant, each.name) for each in forks]
    assert left == [about(3600), about(3600), about(200), None, about(300)]
    assert tenant.get(forks[2].name)["spec"]["ttl"] == {"duration": "200s", "action": "Stop"}
    assert sorted(tenant.guest(each.name).cat("/run/emberbox/identity")[-1] for each in forks[:2]) == [
        "0",
        "1",
    ]


def is_renewable(tenant, name):
    return "renewsFor" in tenant.get(name)["status"]["deadline"]


def test_a_deadline_is_renewable_unless_someone_chose_it(tenant):
    dev = Sandbox.create("dev", **BUSYBOX, **SMALL, config=tenant.config)
    forks = [*dev.fork(), *dev.fork(ttl=300)]
    assert [is_renewable(tenant, each.name) for each in (dev, *forks)] == [True, True, False]
    for step, left, expected in [
        (lambda: dev.refresh(900), 900, True),
        (lambda: dev.refresh(600), 900, True),
        (lambda: dev.set_timeout(100), 100, False),
        (dev.refresh, 300, False),
        (lambda: (expire(tenant, "dev"), dev.resume()), 300, True),
        (lambda: dev.resume(300), 300, False),
        (lambda: (tenant.patch("dev", ttl={"duration": "1h"}), tenant.wait("dev", "Running")), 3600, False),
        (lambda: (tenant.patch("dev", ttl=None), expire(tenant, "dev"), dev.resume()), 300, True),
    ]:
        step()
        assert (seconds_left(tenant, "dev"), is_renewable(tenant, "dev")) == (about(left), expected)


def test_the_defaults_of_mcp_are_renewable(tenant):
    async def story():
        async with Client(mcp_server.server(tenant.config)) as client:
            tenant.sandbox("origin")
            tenant.checkpoint("origin", "origin")
            for tool, arguments, expected in [
                ("create_sandbox", {"name": "a", "checkpoint": "origin"}, True),
                ("resume_sandbox", {"sandbox": "a", "ttl": 900}, False),
                ("resume_sandbox", {"sandbox": "a"}, True),
            ]:
                assert not (await client.call_tool(tool, arguments)).is_error
                assert is_renewable(tenant, "a") is expected
            forked = await client.call_tool("fork_sandbox", {"sandbox": "origin"})
            assert is_renewable(tenant, forked.structured_content["names"][0])

    asyncio.run(story())


def test_use_renews_a_namespace_s_default_and_no_deadline_that_was_chosen(tenant):
    tenant.sandbox("plain", ttl={})
    tenant.sandbox("chosen", ttl={"duration": "1h"})
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/default-ttl=4s")
    tenant.patch("chosen", ttl={"duration": "4s"})
    until = time.monotonic() + 7
    while time.monotonic() < until:
        tenant.guest("plain").run("true")
        with suppress(EmberboxError):
            Sandbox("chosen", replace(tenant.config, wait=1)).run("true")
        time.sleep(0.2)
    ended = datetime.now(UTC)
    assert ["Expired" in dict(tenant.events(name)) for name in ("plain", "chosen")] == [False, True]
    expired_at = datetime.fromisoformat(tenant.wait("plain", "Expired")["status"]["expiresAt"])
    assert 2 < (expired_at - ended).total_seconds() < 6


@pytest.mark.long
def test_a_client_that_waits_for_its_node_keeps_a_default_deadline_off(cluster, tenant):
    absent, in_maintenance = cluster.nodes
    for name, node in (("absent", absent), ("held", in_maintenance)):
        tenant.sandbox(
            name, ttl={"defaultDuration": "1h"}, nodeSelector={"kubernetes.io/hostname": node.name}
        )
    tenant.kubectl("annotate", "node", in_maintenance.name, "emberbox.dev/maintenance=Pause")
    try:
        tenant.wait("held", "NodeMaintenance")
        with agent_away(absent):
            tenant.wait("absent", "NodeUnreachable")
            tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-ttl=4s")
            until = time.monotonic() + 6
            while time.monotonic() < until:
                with pytest.raises(EmberboxError):
                    Sandbox("absent", replace(tenant.config, wait=0)).run("true")
                with pytest.raises(ApiError, match="maintenance"):
                    tenant.sdk("held").run("true")
                time.sleep(0.2)
            assert ["expiredAt" in each["status"]["deadline"] for each in tenant.list()] == [False, False]
            assert ["Expired" in dict(tenant.events(name)) for name in ("absent", "held")] == [False, False]
    finally:
        tenant.kubectl("annotate", "node", in_maintenance.name, "emberbox.dev/maintenance-")


def test_connect_wakes_it_and_leaves_it_five_minutes(tenant):
    tenant.sandbox("dev", ttl={"duration": "100s"})
    for prepare in (lambda: None, lambda: expire(tenant, "dev"), tenant.sdk("dev").pause):
        prepare()
        tenant.attempt("sandbox", "connect", "dev")
        assert (tenant.get("dev")["status"]["phase"], seconds_left(tenant, "dev")) == ("Running", about(300))


def test_the_time_of_a_resume_does_not_run_while_it_waits_for_room(tenant):
    tenant.sandbox("dev", state="Paused", ttl={"action": "Delete"})
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-cpu=0")
    plugin.run(tenant, "resume", "dev", "--ttl=900", "--wait=0")
    eventually(lambda: tenant.wait("dev", "QuotaExceeded")["status"]["deadline"].get("wokenFor") == "900s")
    assert seconds_left(tenant, "dev") is None
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-cpu-")
    tenant.wait("dev", "Running")
    assert seconds_left(tenant, "dev") == about(900)
    assert plugin.run(tenant, "timeout", "dev", "0").endswith(" expired\n")


def test_a_namespace_s_default_and_maximum(tenant):
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/default-ttl=20m")
    tenant.sandbox("plain")
    tenant.sandbox("long", ttl={"duration": "48h"})
    assert (seconds_left(tenant, "plain"), seconds_left(tenant, "long")) == (about(1200), about(48 * 3600))
    expire(tenant, "plain")
    tenant.sdk("plain").resume()
    assert seconds_left(tenant, "plain") == about(1200)
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-ttl=1h")
    eventually(lambda: seconds_left(tenant, "long") == about(3600))
    tenant.sdk("plain").set_timeout(99999)
    assert seconds_left(tenant, "plain") == about(3600)


@pytest.mark.long
def test_deadlines_outlast_the_operator_which_has_a_default_of_its_own(cluster, tenant):
    for name in ("meanwhile", "later", "plain"):
        tenant.sandbox(name)
    tenant.sdk("later").set_timeout(10)
    tenant.sdk("meanwhile").set_timeout(2)
    due = datetime.fromisoformat(tenant.get("later")["status"]["expiresAt"])
    cluster.control_plane.operator.stop()
    try:
        eventually(lambda: seconds_left(tenant, "meanwhile") < 0)
        cluster.control_plane.start_operator("--default-ttl=2h")
        tenant.wait("meanwhile", "Expired")
        operator_is_back = datetime.now(UTC)
        eventually(lambda: seconds_left(tenant, "plain") == about(7200))
        paused = condition(tenant.wait("later", "Expired"), "Running")["lastTransitionTime"]
        assert due <= datetime.fromisoformat(paused) <= max(due, operator_is_back) + timedelta(seconds=3)
    finally:
        cluster.control_plane.operator.stop()
        cluster.control_plane.start_operator()


def test_the_right_to_move_a_deadline_is_not_the_right_to_edit(tenant):
    tenant.sandbox("dev")
    expire(tenant, "dev")
    tenant.grant("keeper", "sandboxes/deadline", "create")
    path = f"/apis/connect.emberbox.dev/v1alpha1/namespaces/{tenant.namespace}/sandboxes/dev/deadline"

    def post(user, **body):
        return tenant.attempt("create", f"--as={user}", "--raw", path, "-f", "-", input=json.dumps(body))

    assert "Forbidden" in post("stranger", seconds=60).stderr
    assert "exactly one of" in post("keeper", seconds=60, wake=True).stderr
    assert "seconds" in post("keeper", seconds=-1).stderr
    assert post("keeper", seconds=60).returncode == 0
    tenant.wait("dev", "Running")


def test_a_checkpoint_is_deleted_after_its_time(tenant):
    tenant.sandbox("dev")
    tenant.apply(manifest("Checkpoint", "brief", source={"sandbox": "dev"}, deleteAfter="1h"))
    tenant.wait("brief", "Ready", kind="checkpoint")
    tenant.patch("brief", kind="checkpoint", deleteAfter="2s")
    eventually(lambda: is_gone(tenant, "brief", "checkpoint"))
