"""What tests of moves share."""

from contextlib import contextmanager

from tests.support.nodes import leftovers
from tests.support.waiting import eventually


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def node_of(tenant, name):
    return tenant.get(name)["status"]["nodeName"]


def node_annotations(tenant, node):
    return tenant.request("GET", f"/api/v1/nodes/{node}")["metadata"]["annotations"]


def class_of(tenant, node):
    return tenant.request("GET", f"/api/v1/nodes/{node}")["metadata"]["labels"].get("emberbox.dev/class")


def set_cordon(tenant, node, is_cordoned):
    tenant.merge(f"/api/v1/nodes/{node}", {"spec": {"unschedulable": is_cordoned}})


@contextmanager
def cordoned(tenant, node):
    set_cordon(tenant, node, True)
    try:
        yield
    finally:
        set_cordon(tenant, node, False)


def guards(tenant):
    pods = tenant.request("GET", "/api/v1/namespaces/emberbox-system/pods")["items"]
    return {pod["spec"]["nodeName"]: pod for pod in pods}


def _try_to_drain(tenant, node, seconds):
    eventually(lambda: node in guards(tenant))
    return tenant.attempt("drain", node, "--ignore-daemonsets", f"--timeout={seconds}s")


def drain(tenant, node):
    """With `kubectl drain`, after which the node stays cordoned."""
    result = _try_to_drain(tenant, node.name, int(tenant.timeout * 0.8))
    statuses = (each["status"] for kind in ("sandbox", "checkpoint") for each in tenant.list(kind))
    assert result.returncode == 0, "\n".join([result.stderr, str(leftovers(node)), *map(str, statuses)])
    assert leftovers(node) == []


def fail_to_drain(tenant, node):
    assert "emberbox-guard" in _try_to_drain(tenant, node.name, 2).stderr


def ask_to_move(tenant, name, request):
    tenant.merge(tenant.path(name), {"metadata": {"annotations": {"emberbox.dev/move": str(request)}}})


def move_has_ended(tenant, name, request):
    move = tenant.get(name)["status"].get("move", {})
    return move if move.get("request") == str(request) and move["step"] in ("Done", "Failed") else None


def holdings(node):
    """The kinds of all that a node has, less cgroups, which the double does not make."""
    return sorted(each.replace(" ", "/").partition("/")[0] for each in leftovers(node) if each[0] != "/")
