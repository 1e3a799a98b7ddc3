"""When a sandbox is to be rewound, and how its status goes from one step to the next. All of it is pure."""

from datetime import datetime, timedelta

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.history import ONE_TIME_PREFIX, REQUESTS_REMEMBERED, Rewind, RewindStep
from emberbox_api.sandbox import OnMemoryLoss, Sandbox, SandboxStatus, State
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import DesiredRewind, ObservedSandbox, Problem
from emberbox_operator.controllers.common.inheritance import inherited_network
from emberbox_operator.controllers.common.objects import has_data, is_rewinding, uid_on_node
from emberbox_operator.controllers.sandbox import branch
from emberbox_operator.controllers.sandbox.run_policy import is_current

RETRY_AFTER = timedelta(seconds=30)
"""For a rewind after a loss that has failed through no fault of its target."""
_FAULTS_OF_A_TARGET = (
    *(Reason.CHECKPOINT_CORRUPT, Reason.CHECKPOINT_INCOMPATIBLE, Reason.BUCKET_CORRUPT),
    *(Reason.UNTRUSTED_PROGRAM, Reason.SOURCE_NOT_FOUND, Reason.VOLUME_IN_USE),
)
_NOT_SENT = dict.fromkeys(("target_uid", "undo_uid", "resources"))


def with_request(sandbox: Sandbox) -> SandboxStatus:
    """Note a new request, or that one which has yet to reach the node was withdrawn."""
    status, wanted, last = sandbox.status, sandbox.spec.rewind, sandbox.status.rewind
    counted = (last and last.counted) or []
    if is_rewinding(sandbox):
        return status
    if wanted and wanted.request not in counted:
        kept = [each for each in counted if not each.startswith(ONE_TIME_PREFIX)]
        counted = [*kept, wanted.request][-REQUESTS_REMEMBERED:]
        begun = _begin(status, wanted.request, wanted.checkpoint or wanted.point or "", counted=counted)
        # A manifest that is applied to a new cluster has the requests of the old one.
        return begun if has_data(sandbox) else _skipped(begun, "The sandbox was created with this request.")
    if last and last.is_under_way and not last.after_loss and last.request != (wanted and wanted.request):
        return _skipped(status, "The request was withdrawn.")
    return status


def after_lost_memory(
    sandbox: Sandbox, observed: ObservedSandbox, known: list[Checkpoint], now: datetime
) -> SandboxStatus:
    """Begin a rewind to the newest fallback that has not been refused, if `onMemoryLoss` asks for one."""
    status, problem, last = sandbox.status, observed.problem, sandbox.status.rewind
    # A damaged checkpoint that the bucket has is downloaded again.
    is_damaged = (
        problem and problem.reason == Reason.CHECKPOINT_CORRUPT and not status.holds(ConditionType.DURABLE)
    )
    is_lost = (problem and problem.reason == Reason.VM_LOST) or (is_damaged and observed.has_content)
    is_wanted = sandbox.spec.on_memory_loss is OnMemoryLoss.REWIND and sandbox.spec.state is State.RUNNING
    if (
        not (is_lost and is_wanted and is_current(sandbox, observed))
        or observed.has_vm
        or (last and last.is_under_way)
    ):
        return status
    refused: list[str] = []
    if last and last.after_loss and last.failed_at:
        is_at_fault = last.reason in _FAULTS_OF_A_TARGET
        if not is_at_fault and now < last.failed_at + RETRY_AFTER:
            return status
        refused = [*(last.refused or ()), *[last.target] * is_at_fault]
    names = [each.metadata.name for each in branch.fallbacks(sandbox, known)]
    if not (target := next((each for each in reversed(names) if each not in refused), None)):
        return status
    return _after_loss(status, target, [each for each in refused if each in names])


def after_lost_node(unassigned: SandboxStatus, point: Checkpoint) -> SandboxStatus:
    """The sandbox has no data any more, and is placed as a copy of the point would be."""
    kept = [each for each in unassigned.conditions if each.type != ConditionType.DURABLE]
    cleared = dict.fromkeys(("image_digest", "checkpoint", "recovered_from", "parked"))
    status = unassigned.model_copy(update=cleared | {"conditions": kept})
    if (last := status.rewind) and last.is_under_way and not last.after_loss:
        # That request was not done, so it counts again once the sandbox is back.
        status = _with(status, counted=[each for each in last.counted or () if each != last.request])
    return sent(_after_loss(status, point.metadata.name, []), point, None)


def with_older_point(
    sandbox: Sandbox, observed: ObservedSandbox | None, known: list[Checkpoint]
) -> SandboxStatus:
    """For one that starts from a point which has turned out to be unusable."""
    status, rewind = sandbox.status, sandbox.status.rewind
    if not rewind or (observed and observed.has_content):
        return status
    sound = [
        each for each in branch.fallbacks(sandbox, known) if not each.status.holds(ConditionType.STALLED)
    ]
    problem = observed.problem if observed and is_current(sandbox, observed) else None
    if any(each.metadata.name == rewind.target for each in sound) and not (problem and problem.stalled):
        return status
    refused = [*(rewind.refused or ()), rewind.target]
    older = (each for each in reversed(sound) if each.status.durable_at and each.metadata.name not in refused)
    point = next(older, None)
    return sent(_after_loss(status, point.metadata.name, refused), point, None) if point else status


def waiting(status: SandboxStatus, problem: Problem | None) -> SandboxStatus:
    return _with(status, reason=problem and problem.reason, message=problem and problem.message)


def sent(status: SandboxStatus, target: Checkpoint, undo_uid: str | None) -> SandboxStatus:
    later = waiting(status, None).model_copy(update={"hold_changes": (status.hold_changes or 0) + 1})
    about = {"target_uid": uid_on_node(target), "resources": target.status.resources}
    return _with(later, step=RewindStep.REWINDING, undo_uid=undo_uid, **about)


def failed(status: SandboxStatus, problem: Problem, now: datetime) -> SandboxStatus:
    return _with(waiting(status, problem), step=RewindStep.FAILED, failed_at=now, **_NOT_SENT)


def with_outcome(
    sandbox: Sandbox, observed: ObservedSandbox, known: list[Checkpoint], now: datetime
) -> SandboxStatus:
    status, outcome, request = sandbox.status, observed.rewind, desired(sandbox)
    if not (status.rewind and request and outcome and outcome.request == request.request):
        return status
    if outcome.problem:
        return failed(status, outcome.problem, now)
    undo = next((each for each in known if each.metadata.uid == request.undo), None)
    if undo and not has_data(undo):
        return status
    target = next((each for each in known if uid_on_node(each) == request.target), None)
    if status.rewind.after_loss and target and (moment := target.status.captured_at):
        status = status.model_copy(update={"went_back_to": moment.replace(microsecond=0)})
    done = {"branch": branch.after_rewind(sandbox, known, outcome.done_at or now)}
    # With the digest, one whose node was lost has data again.
    status = status.model_copy(update=done | {"image_digest": observed.image_digest})
    return _with(status, step=RewindStep.DONE, undo=undo and undo.metadata.name, **_NOT_SENT)


def desired(sandbox: Sandbox) -> DesiredRewind | None:
    if not (rewind := sandbox.status.rewind) or not rewind.target_uid:
        return None
    return DesiredRewind(
        request=f"{rewind.request} {rewind.undo_uid}",
        target=rewind.target_uid,
        undo=rewind.undo_uid,
        network=None if rewind.undo_uid else inherited_network(sandbox),
    )


def problem_of(sandbox: Sandbox) -> Problem | None:
    """Why a rewind keeps the sandbox from being Ready."""
    if not (rewind := sandbox.status.rewind):
        return None
    if rewind.is_under_way:
        message = f"It is going back to {rewind.target}. {rewind.message or ''}"
        return Problem(reason=rewind.reason or Reason.REWINDING, message=message.strip())
    if rewind.step is RewindStep.FAILED and rewind.request == (
        sandbox.spec.rewind and sandbox.spec.rewind.request
    ):
        message = (
            f"It was not rewound to {rewind.target}, and is as it was. {rewind.reason}: {rewind.message}"
            " Remove spec.rewind, or give it a new request."
        )
        return Problem(reason=Reason.REWIND_FAILED, message=message, stalled=True)
    return None


def _after_loss(status: SandboxStatus, target: str, refused: list[str]) -> SandboxStatus:
    request = f"loss-{status.hold_changes or 0}"
    return _begin(status, request, target, after_loss=True, refused=refused or None)


def _begin(status: SandboxStatus, request: str, target: str, **fields: object) -> SandboxStatus:
    kept = {"undo": status.rewind.undo, "counted": status.rewind.counted} if status.rewind else {}
    begun = Rewind(request=request, step=RewindStep.PREPARING, target=target)
    return status.model_copy(update={"rewind": begun.model_copy(update=kept | fields)})


def _skipped(status: SandboxStatus, message: str) -> SandboxStatus:
    return _with(status, step=RewindStep.SKIPPED, reason=None, message=message)


def _with(status: SandboxStatus, **changes: object) -> SandboxStatus:
    assert status.rewind
    return status.model_copy(update={"rewind": status.rewind.model_copy(update=changes)})
