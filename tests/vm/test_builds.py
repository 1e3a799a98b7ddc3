"""A Dockerfile and a template of E2B's, built on real Firecracker."""

import struct
import tarfile

import e2b
import pytest

from emberbox import Checkpoint
from emberbox_local.downloads import debian
from tests.support.builds import build, config_of, steps_run, write_tree
from tests.support.e2b import new_key, point_at
from tests.support.images import Repository, entry, layer, xattrs
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, manifest
from tests.support.waiting import eventually

TIMEOUT = 300
SECRET = "only-the-step-may-read-this"
NET_RAW = 1 << 13
# As `setcap cap_net_raw+ep` writes it.
CAPABILITY = struct.pack("<5I", 0x02000001, NET_RAW, 0, 0, 0)
DOCKERFILE = """\
from emberbox.local/capable as tools\r
RUN --mount=type=secret,id=token cd /run/secrets && cat token && wc -c < token > /out/size \\\r
# a comment\r
    && chown 7:8 /out/size && (sleep 999 &)\r
FROM emberbox.local/busybox
ARG GREETING=hello
ENV PATH=/app/bin:${PATH:-/bin} HOME=/app
USER nobody
WORKDIR /app
COPY --from=tools /out/* ./
COPY --chown=nobody site site/
ADD pack.tgz bin
RUN echo $GREETING $(id -un) $(tool) > site/index.html
HEALTHCHECK CMD wget -qO- localhost:8000
ENTRYPOINT ["httpd", "-f"]
CMD ["-p", "8000", "-h", "site"]
"""


def test_a_dockerfile_becomes_a_warm_checkpoint(cluster, node, tenant, tmp_path):
    busybox, capable = (debian.files() / "busybox").read_bytes(), xattrs({"security.capability": CAPABILITY})
    Repository(cluster.dir, "capable").image(
        layer(
            entry("out/grep", busybox, mode=0o755, pax_headers=capable),
            entry("bin/sh", busybox, mode=0o755),
        )
    )
    write_tree(
        tmp_path,
        {"site/a": "a", "site/b.log": "b", ".dockerignore": "**/*.log", "tool": "#!/bin/sh\necho added"},
    )
    (tmp_path / "tool").chmod(0o755)
    with tarfile.open(tmp_path / "pack.tgz", "w:gz") as archive:
        archive.add(tmp_path / "tool", "tool")
    tenant.secret("for-the-build", token=SECRET)
    said = build(tenant, tmp_path, DOCKERFILE, secrets={"token": "for-the-build"})
    assert ("[hidden]" in said, steps_run(said)) == (True, [2, 10, 11, 13])

    said = build(
        tenant,
        tmp_path,
        DOCKERFILE.replace("$GREETING ", "$GREETING again "),
        secrets={"token": "for-the-build"},
    )
    assert steps_run(said) == [13]
    guest = tenant.sandbox("dev", {"checkpoint": "app"})
    assert guest.sh(
        "wget -qO- localhost:8000; cat size; stat -c %u:%g size site/a .; ls site; echo [$GREETING] $PWD"
    ).splitlines() == [
        "hello again nobody added",
        str(len(SECRET)),
        *("7:8", "65534:65534", "65534:65534", "a", "index.html", "[] /app"),
    ]
    assert guest.sh("id -un; /app/grep CapEff /proc/self/status").split() == [
        "nobody",
        "CapEff:",
        f"{NET_RAW:016x}",
    ]
    assert node.run(f"grep -rlF {SECRET} {node.store}/builds || true") == ""


@pytest.mark.long
def test_a_build_goes_on_after_its_agent_or_its_vm_is_killed(node, tenant):
    def at(step):
        eventually(lambda: any(each.text == f"in {step}" for each in logs()), TIMEOUT)

    steps = [{"run": f"echo {step} >> /log; echo in {step}; sleep 20"} for step in ("one", "two")]
    tenant.apply(
        manifest("Checkpoint", "app", source={"template": BUSYBOX | {"resources": SMALL, "steps": steps}})
    )
    logs = Checkpoint("app", config_of(tenant)).logs
    at("one")
    with agent_away(node):
        pass
    at("two")
    node.run(f"kill -9 {node.vmm_pids()[0]}")
    assert tenant.wait("app", "Ready", "checkpoint")["status"]["rebuilds"] == 1
    assert tenant.sandbox("dev", {"checkpoint": "app"}).read("log").split() == ["one", "two"]


@pytest.mark.long
def test_a_template_of_e2b_s(cluster, tenant, tmp_path, monkeypatch):
    point_at(monkeypatch, cluster, new_key(tenant))
    write_tree(tmp_path, {"site/index.html": "page"})
    template = (
        e2b.Template(file_context_path=tmp_path)
        .from_image(BUSYBOX["image"])
        .set_envs({"TOKEN": 'a "b" `c`', "PORT": "8000"})
        .copy("site", "site")
        .run_cmd('echo "$(whoami) $PWD $TOKEN" > site/built')
        .set_start_cmd("httpd -f -p $PORT -h site", e2b.wait_for_port(8000))
    )
    e2b.Template.build(template, "site", memory_mb=128)
    with e2b.Sandbox.create("site") as sandbox:
        printed = sandbox.commands.run(
            "wget -qO- localhost:8000/built; stat -c %U site/index.html; echo [$TOKEN]"
        ).stdout
    assert printed.splitlines() == ['user /home/user a "b" `c`', "user", "[]"]
