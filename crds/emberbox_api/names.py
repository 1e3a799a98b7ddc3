"""Names that appear in manifests and URLs. All are public, as are those in `deadline.annotations`."""

from enum import StrEnum

GROUP = "emberbox.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
CONNECT_GROUP = f"connect.{GROUP}"
API_SERVICE = f"{VERSION}.{CONNECT_GROUP}"

SYSTEM_NAMESPACE = "emberbox-system"
OPERATOR = "emberbox-operator"
GATEWAY = "emberbox-gateway"
E2B_ROLE = "emberbox-e2b"
E2B_SECRET = "emberbox-e2b-secrets"
BUCKET_CONFIG_MAP = "emberbox-bucket-status"
ORPHAN_KIND, ORPHANS = "Orphan", "orphans"

FINALIZER = f"{GROUP}/cleanup"
NODE_LABEL = f"{GROUP}/sandboxes"
AGENT_ADDRESS_ANNOTATION = f"{GROUP}/agent-address"
MAINTENANCE_ANNOTATION = f"{GROUP}/maintenance"
MAINTENANCE_REACHED_ANNOTATION = f"{GROUP}/maintenance-reached"
IN_USE_ANNOTATION = f"{GROUP}/in-use"
CLASS_LABEL = f"{GROUP}/class"
PEER_ADDRESS_ANNOTATION = f"{GROUP}/peer-address"
CANNOT_DRAIN_ANNOTATION = f"{GROUP}/cannot-drain"
GUARD_LABEL = f"{GROUP}/guard"

MOVE_ANNOTATION = f"{GROUP}/move"
RECOVER_ANNOTATION = f"{GROUP}/recover"
DISCARD_ANNOTATION = f"{GROUP}/discard"
CANARY_ANNOTATION = f"{GROUP}/canary"

OVERRULE_NODE_ANNOTATION = f"{GROUP}/overrule-node"
TOKEN_VERSION_ANNOTATION = f"{GROUP}/token-version"
METADATA_ANNOTATION = f"{GROUP}/e2b-metadata"
TEMPLATE_ANNOTATION = f"{GROUP}/e2b-template"
DEFAULT_TEMPLATE_LABEL = f"{GROUP}/e2b-default"
TEMPLATE_LABEL = f"{GROUP}/e2b-name"
BUILD_ANNOTATION = f"{GROUP}/e2b-build"
MASKED_HOST_ANNOTATION = f"{GROUP}/e2b-masked-host"
TWIN_ANNOTATION = f"{GROUP}/twin"
SNAPSHOT_OF_LABEL = f"{GROUP}/snapshot-of"
API_KEY_LABEL = f"{GROUP}/api-key-for"
POINT_LABEL = f"{GROUP}/point"
SET_LABEL = f"{GROUP}/set"
INDEX_LABEL = f"{GROUP}/index"
SET_TEMPLATE_ANNOTATION = f"{GROUP}/set-template"
SOURCE_UID_ANNOTATION = f"{GROUP}/source-uid"
FORK_VERB = "fork"

DEFAULT_TTL_ANNOTATION = f"{GROUP}/default-ttl"
MAX_TTL_ANNOTATION = f"{GROUP}/max-ttl"
MAX_CPU_ANNOTATION = f"{GROUP}/max-cpu"
MAX_MEMORY_ANNOTATION = f"{GROUP}/max-memory"
MAX_DISK_ANNOTATION = f"{GROUP}/max-disk"
CREDENTIAL_HOSTS_ANNOTATION = f"{GROUP}/credential-hosts"
CREDENTIAL_MODELS_ANNOTATION = f"{GROUP}/credential-models"


class Kind(StrEnum):
    SANDBOX = "Sandbox"
    CHECKPOINT = "Checkpoint"
    SANDBOX_SET = "SandboxSet"
    VOLUME = "SandboxVolume"

    @property
    def plural(self) -> str:
        return "sandboxes" if self is Kind.SANDBOX else f"{self.lower()}s"


class Maintenance(StrEnum):
    PAUSE = "Pause"
    STOP = "Stop"
