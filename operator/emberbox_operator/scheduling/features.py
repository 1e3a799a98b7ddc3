"""The features that a sandbox needs of its node's agent, which can be older than the operator."""

from collections.abc import Collection

from emberbox_api.checkpoint import Template
from emberbox_api.sandbox import SandboxSpec
from emberbox_api.workload import RestartPolicy
from emberbox_node.wire import ClusterAddresses, Feature

_PURPOSES = {
    Feature.CLUSTER_DENY: "keep sandboxes from the cluster's public addresses",
    Feature.TRAVEL: "move data between nodes, or capture a disk alone",
    Feature.BUCKET: "use the bucket, or has none in its settings",
    Feature.CREDENTIALS: "broker credentials",
    Feature.HISTORY: "keep a history, or rewind",
    Feature.VOLUMES: "mount volumes",
    Feature.BUILDS: "run a template's steps or its waitFor",
    Feature.RESTARTS: "restart a command",
}


def needed(guest: SandboxSpec, cluster: ClusterAddresses) -> list[Feature]:
    """`guest` must include the rules and the credentials that the sandbox inherits."""
    egress = guest.network.egress if guest.network else None
    has_way_out = not egress or egress.allow_internet_access or egress.allow_out
    needs: dict[Feature, object] = {
        Feature.CLUSTER_DENY: cluster.ranges and has_way_out,
        Feature.CREDENTIALS: guest.credentials,
        Feature.HISTORY: guest.history,
        Feature.VOLUMES: guest.volumes,
        Feature.RESTARTS: guest.restart_policy not in (None, RestartPolicy.NEVER),
    }
    return [feature for feature, is_needed in needs.items() if is_needed]


def why_too_old(needs: Collection[Feature], offered: Collection[str]) -> str | None:
    """Describe the first missing feature, in words that follow "the node is"."""
    missing = next((each for each in needs if each not in offered), None)
    return missing and f"running a node agent that is too old to {_PURPOSES[missing]}"


def needed_to_build(template: Template | None) -> list[Feature]:
    needs: dict[Feature, object] = {
        Feature.BUILDS: template and (template.steps or template.wait_for),
        Feature.RESTARTS: template and template.restart_policy,
    }
    return [feature for feature, is_needed in needs.items() if is_needed]
