"""Rewinds, history, volumes and post-mortems in real guests. `tests/cluster` has their many cases."""

import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import e2b
import pytest
import yaml

from emberbox import EmberboxError, StreamError
from emberbox.errors import TransferError
from emberbox_local import system
from tests.support.clusters import boot, running_cluster
from tests.support.e2b import new_key, point_at
from tests.support.tenant import CRASH, Tenant
from tests.support.undo import (
    DATA,
    HISTORY,
    NO_POINTS,
    READ_ONLY,
    mark,
    marks,
    point_after_now,
    points,
    volume,
)
from tests.support.waiting import eventually
from tests.vm.conftest import TIMEOUT

pytestmark = pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")


def test_a_rewind_brings_back_a_process_and_its_files_and_an_undo_the_damage(tenant, source):
    volume(tenant)
    guest, dev = tenant.sandbox("dev", source, volumes=DATA), tenant.sdk("dev")
    look = "wget -qO- localhost:8000/file 2>/dev/null || echo down; cat /data/file || true"
    guest.sh("mkdir /site; echo served > /site/file; echo stored > /data/file; httpd -p 8000 -h /site")
    id = dev.status().id
    with dev.exec("sleep 9999") as attached:
        dev.checkpoint("good")
        guest.sh("killall httpd; rm -r /site /data/file")
        dev.rewind("good")
        with pytest.raises(StreamError, match="was rewound"):
            attached.wait()
    assert (guest.sh(look).split(), dev.status().id) == (["served", "stored"], id)
    dev.rewind(undo=True)
    assert guest.sh(look) == "down"


def test_history_skips_an_idle_guest_and_a_lost_vm_goes_back_to_its_newest_point(tenant, source):
    guest = tenant.sandbox("dev", source, history=HISTORY, onMemoryLoss="Rewind")
    mark(guest, "kept")
    newest = point_after_now(tenant, "dev")
    with pytest.raises(AssertionError):
        eventually(lambda: points(tenant, "dev")[-1]["id"] != newest, 12)
    # No stream is open while it runs.
    guest.sh("(while sleep 1; do :; done) > /dev/null 2>&1 &")
    point_after_now(tenant, "dev")
    point_after_now(tenant, "dev")
    with pytest.raises(EmberboxError):
        guest.run(*CRASH)
    eventually(lambda: "wentBackTo" in tenant.get("dev")["status"], TIMEOUT)
    tenant.wait("dev", "Running")
    assert marks(guest) == ["kept"] * 2

    # The newest point is then one that it has been rewound away from.
    tenant.checkpoint("good", "dev")
    mark(guest, "bad")
    point_after_now(tenant, "dev")
    tenant.patch("dev", hooks=NO_POINTS)
    tenant.sdk("dev").rewind("good")
    with pytest.raises(EmberboxError):
        guest.run(*CRASH)
    eventually(lambda: tenant.get("dev")["status"]["rewind"].get("afterLoss"), TIMEOUT)
    eventually(lambda: tenant.attempt("sandbox", "exec", "dev", "--", "true").returncode == 0, TIMEOUT)
    assert marks(guest) == ["kept"] * 2


def test_a_sandbox_that_is_not_running_can_be_read_and_a_guest_can_end_itself(cluster, tenant, source):
    def ends(*command):
        with pytest.raises(EmberboxError):
            guest.run(*command)

    command = ["sh", "-c", "cat /value; echo last words; exec sleep 9999"]
    guest, dev = tenant.sandbox("dev", source, command=command), tenant.sdk("dev")
    mark(guest, "unflushed")
    dev.pause()
    paused = dev.status()
    assert (dev.read_file("/value"), dev.logs().wait().stdout[-11:]) == (b"unflushed\n", "last words\n")
    assert dev.status() == paused
    dev.resume()
    ends("sh", "-c", "trap '' TERM; poweroff; sleep 99")
    assert "exitCode" not in tenant.wait("dev", "PoweredOff")["status"]
    assert "CommandFailed" not in dict(tenant.events("dev"))
    dev.resume()
    eventually(lambda: dev.logs().wait().stdout == "unflushed\nlast words\n", TIMEOUT)
    ends(*CRASH)
    tenant.wait("dev", "VMLost")
    assert "Kernel panic" in dev.logs(console=True).wait().stdout
    logged = (cluster.dir.path / "logs/node-1.log").read_text
    eventually(lambda: re.search(f"{tenant.namespace}/dev: its VM ended: .*Kernel panic", logged()))
    assert (dev.read_file("/value"), dev.logs().wait().stdout) == (b"unflushed\n", "unflushed\nlast words\n")


@pytest.mark.long
def test_logs_outlast_a_power_cut(workspace):
    with (
        mock.patch.object(system, "why_not_native", return_value="the test cuts the power"),
        running_cluster(workspace / "logs") as cluster,
    ):
        tenant, node = Tenant(cluster.dir, cluster.control_plane, TIMEOUT), cluster.nodes[0]
        # Otherwise the node's kernel writes everything out within half a minute.
        node.run("echo 0 > /proc/sys/vm/dirty_writeback_centisecs")
        for name in ("running", "stopped"):
            tenant.sandbox(name, command=["sh", "-c", f"echo {name} | tee /dev/console; exec sleep 9999"])
        time.sleep(12)
        tenant.set_state("stopped", "Stopped")
        node.daemon.stop(signal.SIGKILL)
        boot(node)
        tenant.wait("running", "VMLost")
        tenant.wait("stopped", "Stopped")
        printed = [tenant.sdk(name).logs().wait().stdout for name in ("running", "stopped")]
        assert printed == ["running\n", "stopped\n"]
        assert "stopped" in tenant.sdk("stopped").logs(console=True).wait().stdout


@pytest.mark.long
def test_a_paused_sandbox_s_processes_change_nothing_while_it_is_read(tenant, source, tmp_path):
    guest, dev = tenant.sandbox("dev", source), tenant.sdk("dev")
    guest.sh("mkdir /work; echo before > /work/b; head -c 6000000 /dev/zero > /work/a; cp /work/a /work/c")
    # It acts once the download has begun, and the large files give it the time.
    watcher = "until grep -qa 'pac[k].\\/work' /proc/*/cmdline; do usleep 10000; done; rm /work/*; : > /done"
    guest.sh(f"echo {shlex.quote(watcher)} > /watch; setsid sh /watch < /dev/null > /dev/null 2>&1 &")
    dev.pause()
    copy = dev.download("/work", tmp_path)
    assert ((copy / "b").read_text(), len(list(copy.iterdir()))) == ("before\n", 3)
    dev.resume()
    with suppress(TransferError):
        dev.download("/work", tmp_path / "live")
    eventually(lambda: guest.run("test", "-e", "/done").exit_code == 0, TIMEOUT)


def test_deleted_files_free_their_room_on_the_node(node, tenant, source):
    def mib():
        return int(node.run(f"du -m {node.store}/sandboxes/*/disk.ext4").split()[0])

    guest = tenant.sandbox("dev", source)
    guest.sh("yes | dd of=/large bs=1M count=30 iflag=fullblock conv=fsync; rm /large; seq 99999 > /kept")
    before = mib()
    tenant.set_state("dev", "Paused")
    assert mib() < before - 25
    tenant.set_state("dev", "Running")
    assert (
        guest.sh("echo 3 > /proc/sys/vm/drop_caches; seq 99999 | cmp /kept && touch /new && echo whole")
        == "whole"
    )


@pytest.mark.long
def test_a_volume_grows_outlasts_a_reboot_and_can_be_read_only(tenant, source):
    volume(tenant)
    guest = tenant.sandbox("dev", source, volumes=DATA, user="1000")
    guest.sh("echo kept > /data/file; echo gone > /dev/shm/value")
    with pytest.raises(EmberboxError):
        guest.run("reboot", "-f", user="0")
    eventually(
        lambda: tenant.attempt("sandbox", "exec", "dev", "--", "cat", "/data/file").stdout == "kept\n",
        TIMEOUT,
    )
    assert (marks(guest), "VMLost" in dict(tenant.events("dev"))) == ([], False)
    guest.run("ln", "-s", "/data", "/link", user="0", check=True)
    tenant.sdk("dev").stop()
    with pytest.raises(EmberboxError, match="/data is the volume data"):
        tenant.sdk("dev").read_file("/link/file")
    tenant.sdk("dev").delete()
    volume(tenant, size="256Mi")
    reader = tenant.sandbox("reader", source, volumes=READ_ONLY)
    assert int(reader.sh("df -m /data").split()[-5]) > 200
    assert "Read-only" in reader.run("touch", "/data/file").stderr


@pytest.mark.long
def test_the_example_of_an_agent_s_loop(tenant, tmp_path):
    example = Path(__file__).parents[2] / "examples/try_and_rewind.py"
    config = yaml.safe_load(Path(tenant.kubeconfig).read_text())
    config["contexts"][0]["context"]["namespace"] = tenant.namespace
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    environment = tenant.environment | {"KUBECONFIG": str(tmp_path / "config")}
    printed = subprocess.check_output([sys.executable, example], env=environment, text=True)
    assert [line.split()[0] for line in printed.splitlines()] == ["undone:", "undone:", "kept:", "its"]


@pytest.mark.long
def test_the_volumes_of_e2b_s_sdk(cluster, tenant, source, monkeypatch):
    point_at(monkeypatch, cluster, new_key(tenant))
    monkeypatch.setattr(e2b.volume.connection_config, "REQUEST_TIMEOUT", TIMEOUT)
    data = e2b.Volume.create("Data")
    assert [each.name for each in e2b.Volume.list()] == ["data"]
    data.make_dir("/a/b", force=True, mode=0o750)
    written = data.write_file("/a/b/../../../file", "from outside", uid=1000, mode=0o600)
    assert (written.path, written.uid, written.gid, written.mode, written.size) == (
        "/file",
        1000,
        0,
        0o600,
        12,
    )
    options = {"volume_mounts": {"/mnt/data": data}, "request_timeout": TIMEOUT}
    with e2b.Sandbox.create(source["checkpoint"], **options) as sandbox:
        assert sandbox.commands.run("cd /mnt/data; cat file; echo inside > a/new").stdout == "from outside"
        assert e2b.Volume.connect(data.volume_id).read_file("/a/new") == "inside\n"
        assert data.update_metadata("/a/new", gid=7).gid == 7
        data.remove("/a/b")
        assert [each.path for each in data.list("/", depth=2)] == ["/a", "/a/new", "/file"]
        assert not data.exists("/a/b")
        with pytest.raises(e2b.SandboxException, match="is held by Sandbox"):
            e2b.Sandbox.create(source["checkpoint"], **options)
        with pytest.raises(e2b.VolumeException, match="holds the volume"):
            e2b.Volume.destroy(data.volume_id)
    eventually(lambda: tenant.list() == [], TIMEOUT)
    assert [e2b.Volume.destroy(data.volume_id) for _ in range(2)] == [True, False]
