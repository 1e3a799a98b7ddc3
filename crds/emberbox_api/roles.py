"""What the operator and the gateway may do. The chart and the local cluster both grant exactly this."""

from emberbox_api.access import Json, granting
from emberbox_api.names import (
    API_SERVICE,
    BUCKET_CONFIG_MAP,
    FORK_VERB,
    GATEWAY,
    GROUP,
    OPERATOR,
    ORPHANS,
    Kind,
)

AUTHORITY_SECRET = "emberbox-authority"
AGENT_SECRET = "emberbox-agent"
GATEWAY_SECRET = GATEWAY
SERVING_SECRET = f"{GATEWAY}-serving"
BROKER_SECRET = "emberbox-broker"
TOKENS_SECRET = "emberbox-tokens"

_PLURALS = [kind.plural for kind in Kind]
_COPIES = [Kind.SANDBOX.plural, Kind.CHECKPOINT.plural]


def rules() -> dict[str, dict[str, list[Json]]]:
    """Return each component's rules: for the whole cluster, and for Emberbox's own namespace."""
    issued = [AUTHORITY_SECRET, AGENT_SECRET, GATEWAY_SECRET, SERVING_SECRET]
    return {
        OPERATOR: {
            "ClusterRole": [
                granting(GROUP, _PLURALS, "get", "list", "watch", "patch"),
                granting(GROUP, _COPIES, "create", "delete", FORK_VERB),
                granting(GROUP, [f"{plural}/finalizers" for plural in _PLURALS], "update"),
                granting(GROUP, [f"{plural}/status" for plural in _PLURALS], "patch"),
                granting(GROUP, [ORPHANS], "get", "list", "watch", "create", "patch", "delete"),
                granting("", ["nodes"], "get", "list", "watch", "patch"),
                granting("", ["namespaces"], "list", "watch"),
                granting("discovery.k8s.io", ["endpointslices"], "list", "watch")
                | {"resourceNames": ["kubernetes"]},
                granting("", ["events"], "create"),
                granting("", ["secrets", "configmaps"], "get"),
                granting("apiregistration.k8s.io", ["apiservices"], "get", "patch")
                | {"resourceNames": [API_SERVICE]},
            ],
            "Role": [
                granting("coordination.k8s.io", ["leases"], "get", "create", "update"),
                granting("", ["pods"], "list", "watch", "create", "patch", "delete"),
                granting("", ["configmaps"], "create", "patch", "delete")
                | {"resourceNames": [BUCKET_CONFIG_MAP]},
                granting("", ["secrets"], "create"),
                granting("", ["secrets"], "update") | {"resourceNames": issued},
            ],
        },
        GATEWAY: {
            "ClusterRole": [
                granting(GROUP, [Kind.SANDBOX.plural], "get", "list", "watch", "patch"),
                granting(GROUP, [Kind.CHECKPOINT.plural], "get"),
                granting("", ["nodes"], "get", "list"),
                granting("authorization.k8s.io", ["subjectaccessreviews"], "create"),
            ],
            "Role": [granting("", ["configmaps"], "list", "watch")],
        },
    }
