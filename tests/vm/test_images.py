"""What real guests make of images."""

import stat
import struct
import tarfile

from emberbox_local.downloads import debian
from emberbox_local.downloads.cache import cached
from emberbox_local.shell import run
from tests.support import images
from tests.support.images import Repository, entry, layer, xattrs
from tests.support.tenant import SMALL, condition, manifest

# As `setfacl -m u:2345:r` writes it.
ACL = struct.pack("<I" + "HHi" * 5, 2, *(1, 6, -1), *(2, 4, 2345), *(4, 0, -1), *(16, 4, -1), *(32, 0, -1))
LOOKS_UP_LOCALHOST = b"""
#include <netdb.h>
#include <stdio.h>
int main(int count, char **words) {
    struct addrinfo *found;
    printf("%s: %s\\n", words[count - 1], getaddrinfo("localhost", 0, 0, &found) ? "unknown" : "found");
    return 7;
}
"""


def musl_layer():
    def fill(result, root):
        debian.unpack(["musl-dev"], root)
        library = root / "usr/lib/x86_64-linux-musl"
        options = ("-nostdinc", "-nostdlib", "-isystem", root / "usr/include/x86_64-linux-musl")
        linked = (
            library / "Scrt1.o",
            f"-L{library}",
            "-Wl,--no-as-needed,-lc,-dynamic-linker,/lib/ld-musl-x86_64.so.1",
        )
        run("cc", *options, *linked, "-o", result / "app", "-x", "c", "-", input=LOOKS_UP_LOCALHOST)
        (library / "libc.so").rename(result / "ld-musl-x86_64.so.1")

    built = cached("musl-program", "Building a program against musl", fill)
    return layer(
        *(
            entry(name, (built / name.removeprefix("lib/")).read_bytes(), mode=0o755)
            for name in ("app", "lib/ld-musl-x86_64.so.1")
        )
    )


def test_layers_look_as_they_do_in_a_container(cluster, node, tenant):
    base = layer(
        entry("busybox", (debian.files() / "busybox").read_bytes(), mode=0o755),
        entry("etc/passwd", b"app:x:2345:2346::/home/app:/bin/false\n"),
        entry("etc/group", b"app:x:2346:\nextra:x:77:other,app\n"),
        entry("etc/hosts"),
        *(entry(f"srv/{name}") for name in ("kept", "removed", "gone/child", "opaque/old")),
    )
    changes = layer(
        *(entry(f"srv/{name}") for name in (".wh.removed", ".wh.gone", "opaque/.wh..wh..opq", "opaque/new")),
        entry("srv/theirs", uid=2345, gid=2346, mode=0o600),
        entry("srv/setuid", mode=0o755 | stat.S_ISUID),
        entry("opt/dated", uid=70_000, pax_headers={"mtime": "4102444800.123456789"}),
        entry("opt/same", type=tarfile.LNKTYPE, linkname="opt/dated"),
        entry("opt/device", type=tarfile.BLKTYPE, devmajor=259, devminor=300, mtime=5),
        entry("opt/shared", b"by ACL\n", mode=0o640, pax_headers=xattrs({"system.posix_acl_access": ACL})),
    )
    repository = Repository(cluster.dir, "layered")
    config = {"User": "app", "WorkingDir": "/srv", "Env": ["GREETING=a=b c"]}
    lower = {"image": f"{repository.reference}@{repository.image(base)['digest']}"}
    tenant.sandbox("lower", lower, state="Stopped")
    repository.index(
        repository.image(base, architecture="arm64"),
        repository.image(base, changes, config=config, zstd=True),
    )
    guest = tenant.sandbox("dev", {"image": repository.reference})

    script = """id; pwd; echo "$HOME $GREETING" >/dev/stdout
        ping -c 1 localhost 2>&1 | head -n 1 | cut -d: -f1
        stat -c '%n %u:%g %a' $(find . -mindepth 1 | sort)
        cd /opt; cat shared; stat -c '%n %u %h %t:%T %y' . dated device; [ dated -ef same ] && echo linked"""
    assert guest.run("/busybox", "sh", "-c", script).stdout.splitlines() == [
        "uid=2345(app) gid=2346(app) groups=77(extra)",
        "/srv",
        "/home/app a=b c",
        "PING localhost (127.0.0.1)",
        "./kept 0:0 644",
        "./opaque 0:0 755",
        "./opaque/new 0:0 644",
        "./setuid 0:0 4755",
        "./theirs 2345:2346 600",
        "by ACL",
        ". 0 2 0:0 1970-01-01 00:00:00.000000000 +0000",
        "dated 70000 2 0:0 2100-01-01 00:00:00.123456789 +0000",
        "device 0 1 103:12c 1970-01-01 00:00:05.000000000 +0000",
        "linked",
    ]
    # It has BusyBox in the same blocks as the image of its lower layer.
    assert "shared" in node.run(f"filefrag -v $(ls -t {node.store}/blobs/*/rootfs | head -n 1)")


def test_a_private_musl_image_with_nothing_else_in_it(cluster, tenant, new_tenant):
    repository = Repository(cluster.dir, "private")
    made = repository.image(musl_layer(), config={"Entrypoint": ["/app"], "Cmd": ["localhost"]})
    source, neighbour = {"image": f"{repository.reference}@{made['digest']}"}, new_tenant()
    for owner, password in ((tenant, images.PASSWORD), (neighbour, "wrong-password")):
        login = (
            "--docker-server=emberbox.local",
            f"--docker-username={images.USER}",
            f"--docker-password={password}",
        )
        owner.kubectl("create", "secret", "docker-registry", "login", *login)
    with_login = {"imagePullSecrets": [{"name": "login"}]}

    with images.behind_a_password(cluster.dir, cluster.registry):
        tenant.sandbox("dev", source, runEntrypoint=True, **with_login)
        try:
            for name, spec, advice in (("none", {}, "give a login"), ("wrong", with_login, "was accepted")):
                neighbour.apply(manifest("Sandbox", name, source=source, resources=SMALL, **spec))
                message = condition(neighbour.wait(name, "ImagePullFailed"), "Ready")["message"]
                assert (advice in message, "wrong-password" in message) == (True, False), message
                neighbour.clear()
        finally:
            neighbour.clear()

    sandbox = tenant.sdk("dev")
    logged = sandbox.logs(follow=True).wait()
    assert (logged.stdout, logged.exit_code) == ("localhost: found\n", 7)
    sandbox.write_file("/made/file", "no shell, no tar")
    assert sandbox.read_file("/made/file") == b"no shell, no tar"
    assert sandbox.run("true").exit_code == 127
