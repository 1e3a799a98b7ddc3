"""The SDK's handling of objects, and of each way to log in."""

import asyncio
import base64
import inspect
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import emberbox
from emberbox import ApiError, AsyncSandbox, CommandError, CopiedCredentialsWarning, NotReadyError, Sandbox
from emberbox.resources.client import ResourceClient
from emberbox_api import login
from tests.doubles.node import write_script
from tests.support.tenant import BUSYBOX, SMALL


def names(tenant):
    return tenant.kubectl("get", "emberbox", "-o", "name").split()


def test_a_sandbox_s_life(tenant):
    with Sandbox.create(
        **BUSYBOX, **SMALL, env={"A": "b"}, labels={"job": "1"}, config=tenant.config
    ) as sandbox:
        sandbox.run("echo kept > /dev/shm/value", check=True)
        sandbox.pause()
        assert sandbox.status().phase == "Paused"
        with pytest.raises(ApiError, match="is Paused, not Running"):
            sandbox.run("true")
        with pytest.warns(CopiedCredentialsWarning):
            checkpoint = sandbox.checkpoint()
        sandbox.resume()
        with pytest.raises(CommandError, match="exited with 3") as failure:
            sandbox.run(["exit", "3"], check=True)
        assert failure.value.result.exit_code == 3

        (found,) = Sandbox.find("job=1", config=tenant.config)
        with found, Sandbox.create(checkpoint=checkpoint, config=tenant.config) as copy:
            assert [copy.run(each).stdout for each in ("cat /dev/shm/value", "printenv A")] == [
                "kept\n",
                "b\n",
            ]
        assert sandbox.status().phase == "Running"
    assert names(tenant) == [f"checkpoint.emberbox.dev/{checkpoint}"]


def test_forks_come_from_one_capture_and_leave_no_checkpoint(tenant):
    hooks = {"beforeCapture": ["sh", "-c", "echo captured >> /notes"]}

    async def fork_five():
        async with await AsyncSandbox.create(
            **BUSYBOX, **SMALL, spec={"hooks": hooks}, config=tenant.config
        ) as parent:
            children = await parent.fork(5)
            results = await asyncio.gather(*(each.run("cat /notes") for each in (parent, *children)))
            await asyncio.gather(*(child.delete() for child in children))
            return [result.stdout for result in results]

    with pytest.warns(CopiedCredentialsWarning):
        assert asyncio.run(fork_five()) == ["captured\n"] * 6
    assert names(tenant) == []


@pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")
def test_what_does_not_start_is_explained_and_not_left_behind(tenant):
    with pytest.raises(NotReadyError, match="manifest unknown") as failure:
        Sandbox.create(image="emberbox.local/absent", config=tenant.config)
    assert failure.value.reason == "ImagePullFailed"
    with pytest.raises(ApiError, match="unknown field"):
        Sandbox.create(**BUSYBOX, spec={"sorce": {}}, config=tenant.config)
    spec = {"hooks": {"afterRestore": ["exit", "1"]}}
    with Sandbox.create(**BUSYBOX, **SMALL, spec=spec, config=tenant.config) as parent:
        with pytest.raises(NotReadyError, match="HookFailed"):
            parent.fork(2)
        with pytest.raises(emberbox.EmberboxError, match="from 1 to 100"):
            parent.fork(0)
    tenant.kubectl("wait", "--for=delete", "sandboxes,checkpoints", "--all")
    assert names(tenant) == []


USES = {
    "rewind": ("good",),
    "history": (),
    "status": (),
    "resume": (),
    "set_timeout": (900,),
    "refresh": (),
    "fork": (),
    "checkpoint": (),
    "run": ("true",),
    "run_code": ("1",),
    "exec": ("true",),
    "spawn": ("true",),
    "processes": (),
    "logs": (),
    "upload": (__file__, "/a"),
    "download": ("/a",),
    "write_file": ("/a", "a"),
    "read_file": ("/a",),
    "forward": (80,),
    "admission": (),
    "pause": (),
    "move": (),
    "stop": (),
}


@pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")
def test_a_handle_never_reaches_a_namesake(tenant):
    others = {"create", "get", "find", "process", "delete"}
    assert {each for each in dir(Sandbox) if not each.startswith("_")} == USES.keys() | others
    handles = [first := Sandbox.create("dev", **BUSYBOX, **SMALL, config=tenant.config)]
    for method in ("status", "run", "processes", "forward", "admission", "refresh", "pause"):
        handles.append(named := tenant.sdk("dev"))
        result = getattr(named, method)(*USES[method])
        if method == "forward":
            result.close()
    first.delete()
    # Any use that reached this one would wake it.
    tenant.sandbox("dev", network={"ingress": {"autoResume": True}})
    tenant.sdk("dev").set_timeout(0)
    namesake = tenant.wait("dev", "Expired")

    for method, arguments in USES.items():
        with pytest.raises(ApiError, match="was deleted"):
            getattr(first, method)(*arguments)
    for handle in handles:
        with pytest.raises(ApiError, match="was deleted"):
            handle.process("0" * 12).kill()
        handle.delete()
    assert (tenant.get("dev"), names(tenant)) == (namesake, ["sandbox.emberbox.dev/dev"])


@pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")
@pytest.mark.parametrize(
    ("method", "arguments"),
    [("fork", ()), ("fork", (2,)), ("checkpoint", ()), ("set_timeout", (0,)), ("admission", ())],
)
def test_a_namesake_that_comes_in_the_middle_of_a_call_is_left_alone(tenant, monkeypatch, method, arguments):
    first, get = Sandbox.create("dev", **BUSYBOX, **SMALL, config=tenant.config), ResourceClient.get

    async def get_and_be_overtaken(*given):
        monkeypatch.undo()
        found = await get(*given)
        tenant.kubectl("delete", "sandbox", "dev")
        tenant.sandbox("dev", hooks={"beforeCapture": ["sh", "-c", "echo captured > /notes"]})
        return found

    monkeypatch.setattr(ResourceClient, "get", get_and_be_overtaken)
    with pytest.raises(emberbox.EmberboxError, match="another has its name"):
        getattr(first, method)(*arguments)
    assert tenant.sdk("dev").run("cat /notes").exit_code == 1


@pytest.mark.parametrize("name", ["Sandbox", "Process", "Forwarding"])
def test_the_plain_and_the_async_sdk_have_the_same_methods(name):
    def methods(cls):
        public = (each for each in dir(cls) if not each.startswith("_"))
        return {each: list(inspect.signature(getattr(cls, each)).parameters) for each in public}

    assert methods(getattr(emberbox, name)) == methods(getattr(emberbox, f"Async{name}"))


def kubeconfig_with(tenant, path, user):
    content = json.loads(Path(tenant.kubeconfig).read_text())
    content["users"][0]["user"] = user
    path.write_text(json.dumps(content))
    return replace(tenant.config, kubeconfig=str(path))


def who(config):
    """The API server names whom it refuses."""
    with pytest.raises(ApiError) as refusal:
        Sandbox.find(config=config)
    return str(refusal.value)


def plugin(directory, status):
    answer = json.dumps(
        {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    )
    (directory / "answer").write_text(answer)
    write_script(directory / "plugin", 'echo "$KUBERNETES_EXEC_INFO" > "$1/asked"; cat "$1/$FILE"')
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "./plugin",
            "args": [str(directory)],
            "env": [{"name": "FILE", "value": "answer"}],
            "provideClusterInfo": True,
        }
    }


def test_every_way_to_log_in(cluster, tenant, tmp_path):
    for account in ("first", "second"):
        tenant.kubectl("create", "serviceaccount", account)
    token, later = (tenant.kubectl("create", "token", account).strip() for account in ("first", "second"))
    (tmp_path / "token").write_text(token + "\n")
    identity = cluster.dir.authority("kubernetes").client("certified")
    certificate = {
        "clientCertificateData": (identity / "tls.crt").read_text(),
        "clientKeyData": (identity / "tls.key").read_text(),
    }
    admin = json.loads(Path(tenant.kubeconfig).read_text())["users"][0]["user"]

    def log_in(name, user):
        return who(kubeconfig_with(tenant, tmp_path / name, user))

    assert ':first" cannot list' in log_in("plain", {"token": token})
    assert ':first" cannot list' in log_in("file", {"tokenFile": "token"})
    provider = {"auth-provider": {"name": "oidc", "config": {"id-token": token}}}
    assert ':first" cannot list' in log_in("provider", provider)
    inline = zip(("client-certificate-data", "client-key-data"), certificate.values(), strict=True)
    assert '"certified" cannot' in log_in(
        "inline", {key: base64.b64encode(text.encode()).decode() for key, text in inline}
    )
    assert '"someone" cannot list' in log_in("as", admin | {"as": "someone"})
    assert '"certified" cannot list' in log_in("certificate", plugin(tmp_path, certificate))
    assert "https://" in json.loads((tmp_path / "asked").read_text())["spec"]["cluster"]["server"]
    assert "gave neither" in log_in("empty", plugin(tmp_path, {}))
    failing = {"exec": {"apiVersion": "v1", "command": sys.executable, "args": ["-c", "exit(3)"]}}
    assert "exited with 3" in log_in("failing", failing)

    expiring = plugin(tmp_path, {"token": token, "expirationTimestamp": "2020-01-01T00:00:00Z"})
    assert ':first" cannot list' in log_in("expiring", expiring)
    assert ':second" cannot list' in log_in("expiring", plugin(tmp_path, {"token": later}))


def test_a_pod_logs_in_as_its_service_account(cluster, tenant, tmp_path, monkeypatch):
    tenant.kubectl("create", "serviceaccount", "pod")
    (tmp_path / "token").write_text(tenant.kubectl("create", "token", "pod"))
    (tmp_path / "namespace").write_text("its-own")
    (tmp_path / "ca.crt").write_bytes(cluster.dir.authority("kubernetes").certificate.read_bytes())
    monkeypatch.setattr(login, "_POD_TOKEN", tmp_path / "token")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.dir.ports["kube-apiserver"]))
    refusal = who(emberbox.Config())
    assert (':pod" cannot list' in refusal, 'namespace "its-own"' in refusal) == (True, True)


def test_the_first_kubeconfig_s_context_is_the_current_one(tenant, tmp_path):
    (other := tmp_path / "other").write_text(json.dumps({"current-context": "absent"}))
    assert Sandbox.find(config=replace(tenant.config, kubeconfig=f"{tenant.kubeconfig}:{other}")) == []
    assert "absent" in who(replace(tenant.config, kubeconfig=f"{other}:{tenant.kubeconfig}"))
