"""A real Ingress controller, in a pod, which ends TLS for the gateway."""

from types import SimpleNamespace

from emberbox_api.names import SYSTEM_NAMESPACE

HOST = "sandboxes.localhost"
NODE_PORT = 30443
_LOADER = "/lib64/ld-linux-x86-64.so.2"


def install(cluster_dir, plane, program):
    identity = cluster_dir.authority("ingress").server("ingress", [HOST, f"*.{HOST}"])
    pair = (f"--cert={identity}/tls.crt", f"--key={identity}/tls.key")
    plane.kubectl("create", "secret", "tls", "ingress", *pair, "-n", SYSTEM_NAMESPACE)
    plane.kubectl("create", "serviceaccount", "traefik")
    plane.kubectl(
        "create",
        "clusterrolebinding",
        "traefik",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:traefik",
    )
    container = {
        "name": "traefik",
        # The node would take minutes to unpack an image with so large a program.
        "image": "emberbox.local/pause",
        "command": ["/traefik", "--providers.kubernetesingress", "--global.checknewversion=false"],
        "args": ["--entrypoints.secure.address=:8443", "--entrypoints.secure.http.tls"],
        "volumeMounts": [{"name": "program", "mountPath": "/traefik"}, {"name": "ld", "mountPath": _LOADER}],
    }
    files = {"program": str(program), "ld": _LOADER}
    mounts = [{"name": name, "hostPath": {"path": path}} for name, path in files.items()]
    pod = {"serviceAccountName": "traefik", "containers": [container], "volumes": mounts}
    about = {"name": "traefik", "labels": (labels := {"app": "traefik"})}
    service = {"type": "NodePort", "selector": labels, "ports": [{"port": 8443, "nodePort": NODE_PORT}]}
    plane.apply(
        [
            {"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": pod},
            {"apiVersion": "v1", "kind": "Service", "metadata": about, "spec": service},
        ]
    )
    port = cluster_dir.ports[f"node-{NODE_PORT}"]
    values = {"publicUrl": f"https://{HOST}:{port}", "ingress": {"enabled": True, "tlsSecretName": "ingress"}}
    return SimpleNamespace(port=port, authority=identity / "ca.crt", values=values)
