"""Pure functions from an image, a source and a spec to what runs in the guest."""

from collections.abc import Mapping

from emberbox_agent.builds.plan import variables
from emberbox_agent.errors import StalledError
from emberbox_agent.store.manifest import Image, Launch, Workload
from emberbox_api.network import Network
from emberbox_api.status import Reason
from emberbox_api.workload import GuestSpec
from emberbox_node.wire import DesiredSandbox, Need

COMMAND_LIMIT = 64
"""Of a sandbox and its ancestors together."""

BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE"),
)
"""For the clients that bring their own roots."""

# The kernel takes no longer one, and every command would fail.
_VARIABLE_LIMIT = (128 << 10) - 1
_FIXED_AT_START = ("command", "run_entrypoint", "env", "user", "working_dir")


def of_image(image: Image) -> Workload:
    return Workload(user=image.user, working_dir=image.working_dir, env=variables(image))


def needs(spec: GuestSpec, with_env: bool, with_files: bool) -> list[Need]:
    parts = {Need.ENV: spec.env if with_env else None, Need.FILES: spec.files if with_files else None}
    return [need for need, items in parts.items() if any(item.value_from for item in items or ())]


def at_start(inherited: Workload, spec: GuestSpec, image: Image, values: Mapping[str, bytes]) -> Workload:
    """`values` are those of the variables that come from Secrets and ConfigMaps."""
    env = dict(inherited.env)
    for variable in spec.env or ():
        value = values.get(variable.name) if variable.value_from else (variable.value or "").encode()
        if value is not None:
            env[variable.name] = text_of(variable.name, value)
    user, directory = spec.user or inherited.user, spec.working_dir or inherited.working_dir
    commands = list(inherited.commands)
    if spec.run_entrypoint and not (image.entrypoint or image.cmd):
        raise _unusable("runEntrypoint is set, and the image has no entrypoint or command. Give a command.")
    if argv := [*image.entrypoint, *image.cmd] if spec.run_entrypoint else spec.command:
        commands.append(Launch(argv=argv, user=user, working_dir=directory))
    if len(commands) > COMMAND_LIMIT:
        raise _unusable(
            f"Its ancestors have {COMMAND_LIMIT} commands, which is the limit. Leave out its own."
        )
    return Workload(user=user, working_dir=directory, env=env, commands=commands, trust=inherited.trust)


def with_live_fields(started: Workload, inherited: Workload, spec: GuestSpec) -> Workload:
    """The workload as it was started, with the fields that follow the spec at once."""
    return started.model_copy(
        update={
            "restart_policy": spec.restart_policy or inherited.restart_policy,
            "hooks": spec.hooks or inherited.hooks,
            "readiness_probe": spec.readiness_probe or inherited.readiness_probe,
            "network": (spec.network or Network()).over(inherited.network),
            "rate_limits": spec.rate_limits or inherited.rate_limits,
        }
    )


def with_credentials(present: Workload, spec: GuestSpec) -> Workload:
    """The workload as a new program gets it. These variables are not stored, so no copy inherits them."""
    bundles = dict.fromkeys(BUNDLE_VARIABLES, present.trust.bundle) if present.trust else {}
    placeholders = {each.env: each.placeholder for each in spec.credentials or () if each.env}
    return present.model_copy(update={"env": bundles | present.env | placeholders})


def unknown_network_fields(present: Workload, desired: DesiredSandbox) -> list[str]:
    sections = {"network": present.network, "setupEgress": desired.setup_egress}
    return [f"{name}.{each}" for name, part in sections.items() if part for each in part.unknown_fields()]


def fixed_part(spec: GuestSpec) -> GuestSpec:
    """The fields that cannot change in a running guest."""
    return GuestSpec(**{name: getattr(spec, name) or None for name in _FIXED_AT_START})


def deferred(spec: GuestSpec, applied: GuestSpec) -> list[str]:
    """The fields whose edits wait for the next cold boot."""
    wanted, present = fixed_part(spec).to_json(), applied.to_json()
    return [name for name in wanted | present if wanted.get(name) != present.get(name)]


def text_of(name: str, value: bytes) -> str:
    if len(f"{name}=") + len(value) > _VARIABLE_LIMIT:
        raise _unusable(f"The variable {name} is longer than {_VARIABLE_LIMIT} bytes. Put it in a file.")
    text = value.decode(errors="ignore")
    if "\0" in text or text.encode() != value:
        raise _unusable(f"The variable {name} is not UTF-8 text without NUL. Put it in a file.")
    return text


def _unusable(message: str) -> StalledError:
    return StalledError(Reason.SETUP_FAILED, message)
