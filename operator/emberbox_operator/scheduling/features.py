"""The features that a sandbox needs of its node's agent, which can be older than the operator."""

from collections.abc import Collection

from emberbox_api.network import Egress
from emberbox_node.wire import ClusterAddresses, Feature

_PURPOSES = {Feature.CLUSTER_DENY: "keep sandboxes from the cluster's public addresses"}


def needed(egress: Egress | None, cluster: ClusterAddresses) -> list[Feature]:
    has_way_out = not egress or egress.allow_internet_access or egress.allow_out
    return [Feature.CLUSTER_DENY] if cluster.ranges and has_way_out else []


def why_too_old(needs: Collection[Feature], offered: Collection[str]) -> str | None:
    """Describe the first missing feature, in words that follow "the node is"."""
    missing = next((each for each in needs if each not in offered), None)
    return missing and f"running a node agent that is too old to {_PURPOSES[missing]}"
