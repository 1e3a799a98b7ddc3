"""Which volumes a sandbox takes, drops, or keeps through a rewind. All of it is pure."""

from emberbox_agent.errors import StalledError
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord, Stage
from emberbox_agent.store.manifest import Mount
from emberbox_api.sandbox import State
from emberbox_api.status import Reason
from emberbox_api.volume import VOLUME_LIMIT
from emberbox_node.wire import DesiredSandbox, DesiredVolume


def to_attach(desired: DesiredSandbox, record: SandboxRecord) -> list[DesiredVolume]:
    present = {each.name for each in record.volumes if each.lease}
    wanted = desired.volumes if desired.state is not State.STOPPED else None
    return [each for each in wanted or () if each.is_held and each.name not in present]


def to_detach(desired: DesiredSandbox, record: SandboxRecord) -> list[Mount]:
    """Never one with writes that no pin has, whatever the operator has forgotten."""
    if record.stage not in (Stage.PREPARED, Stage.STOPPED):
        return []
    leases = _leases(desired)
    ended = (each for each in record.volumes if each.lease and each.lease != leases.get(each.name))
    return [each for each in ended if each.read_only or each.is_saved]


def free_slot(record: SandboxRecord, wanted: DesiredVolume) -> int:
    slots = set(range(VOLUME_LIMIT)) - {each.slot for each in record.volumes}
    if record.stage in (Stage.COPIED, Stage.PAUSED) and not (record.machine and record.machine.has_slots):
        why = "its memory is from release 0.1.0, which had no drives for volumes. Capture its source anew"
    elif any(each.path == wanted.path for each in record.volumes):
        why = f"its source had a volume at {wanted.path}, of which it has a private clone. Give another path"
    elif not slots:
        why = f"with its private clones it has {VOLUME_LIMIT} volumes, which is the limit"
    else:
        return min(slots)
    raise StalledError(Reason.VOLUME_UNUSABLE, f"It cannot take the volume {wanted.name}, since {why}.")


def after_rewind(
    desired: DesiredSandbox, record: SandboxRecord, theirs: list[Mount], has_memory: bool
) -> list[Mount]:
    """A volume goes back only within one lease. So a rewind undoes no write that was given back to it."""
    if any(each.is_releasing for each in desired.volumes or ()):
        raise StalledError(Reason.VOLUME_NOT_READY, "It is saving a volume. Try again in a moment.")
    leases, their_leases = _leases(desired), {each.name: each.lease for each in theirs}
    kept = []
    for each in theirs:
        if not each.lease or each.name not in leases:
            kept.append(each.as_private())
        elif each.lease == leases[each.name]:
            kept.append(each.model_copy(update={"is_saved": False}))
        elif has_memory:
            raise StalledError(
                Reason.VOLUME_IN_USE,
                f"The target's memory needs the volume {each.name} as it was then, and that has been given"
                " back since. Start a new sandbox from the target, which gets a private clone.",
            )
    _require_room(desired, kept)
    # Last, since a stop costs the memory, and mends none of the above.
    if own := next((e for e in record.volumes if e.is_writer and e.lease != their_leases.get(e.name)), None):
        raise StalledError(
            Reason.VOLUME_IN_USE,
            f"The target is not from its present use of the volume {own.name}. Stop the sandbox first, which"
            " saves the volume, and then rewind it.",
        )
    return kept


def _require_room(desired: DesiredSandbox, kept: list[Mount]) -> None:
    private = {each.path for each in kept if not each.lease}
    own = {each.path for each in desired.volumes or ()}
    if shared := private & own:
        why = f"a private clone at {min(shared)}, where the sandbox has a volume"
    elif len(private | own) > VOLUME_LIMIT:
        why = f"private clones, with which the sandbox would have more than {VOLUME_LIMIT} volumes"
    else:
        return
    raise StalledError(Reason.VOLUME_UNUSABLE, f"The target has {why}. Start a new sandbox from it.")


def _leases(desired: DesiredSandbox) -> dict[str, str | None]:
    return {each.name: each.lease for each in desired.volumes or ()}
