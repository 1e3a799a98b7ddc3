"""A sandbox's record, its next step and what the operator is told, with no agent."""

import uuid
from pathlib import Path

import pytest

from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.backoff import Backoff
from emberbox_agent.lifecycle.sandbox.observe import Live, observe
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.record import _PORTABLE, SandboxRecord, Stage, Start
from emberbox_agent.store import records
from emberbox_agent.store.manifest import Workload
from emberbox_api.network import CLOSED
from emberbox_api.workload import Probe
from emberbox_node.wire import DesiredSandbox, Problem

SAMPLE = records.load(SandboxRecord, Path(__file__).parents[1] / "formats/1/sandbox-record.json")
MACHINE = SAMPLE.machine.model_copy(update={"workload": Workload()})
VM, CHECKPOINT = SAMPLE.vm, SAMPLE.checkpoint

NEW = SandboxRecord()
PREPARED = NEW.prepared(MACHINE, Workload())
COPIED = NEW.copied(CHECKPOINT, MACHINE, Workload())
BOOTING = PREPARED.booted(VM, MACHINE.size, Start.FIRST_BOOT)
RUNNING = BOOTING.with_setup_finished()
PAUSED = RUNNING.paused(CHECKPOINT, before_ready=False)
RESUMING = PAUSED.restored(VM, Start.RESUME)
STOPPING = RUNNING.stopping()
STOPPED = STOPPING.stopped()
LOST = RUNNING.lost()
TO_BE_PAUSED = RUNNING.model_copy(update={"pause_when_ready": True})

PROBE = {"exec": {"command": ["true"]}}
PROBED = {"guest": {"readinessProbe": PROBE}}
HOOKED = {"guest": {"hooks": {"afterRestore": ["true"]}}}
EXPIRED = {"hold": {"reason": "Expired", "state": "Paused"}}
OVER_QUOTA = {"hold": {"reason": "QuotaExceeded"}}
OPEN = {"allowInternetAccess": True}
SHUT = {"guest": {"network": {"egress": {"allowInternetAccess": False}}}}


def desired(state="Running", **fields):
    identity = {"uid": str(uuid.uuid4()), "namespace": "a", "name": "b", "revision": 1}
    return DesiredSandbox.model_validate(identity | {"source": {"image": "busybox"}, "state": state} | fields)


@pytest.mark.parametrize(
    ("record", "to_run", "to_pause", "to_stop", "to_rest"),
    [
        (NEW, Step.FETCH, Step.FETCH, Step.FETCH, None),
        (PREPARED, Step.BOOT, Step.BOOT, None, None),
        (COPIED, Step.RESTORE, Step.RESTORE, Step.RESTORE, None),
        (BOOTING, Step.SET_UP, Step.SET_UP, Step.STOP, Step.PAUSE),
        (RUNNING, None, Step.PAUSE, Step.STOP, Step.PAUSE),
        (PAUSED, Step.RESTORE, None, Step.RESTORE, None),
        (RESUMING, Step.SET_UP, Step.PAUSE, Step.STOP, Step.PAUSE),
        (STOPPING, Step.STOP, Step.STOP, Step.STOP, Step.STOP),
        (STOPPED, Step.BOOT, Step.BOOT, None, None),
        (LOST, Step.RECOVER, Step.RECOVER, Step.RECOVER, Step.RECOVER),
    ],
)
def test_the_next_step(record, to_run, to_pause, to_stop, to_rest):
    steps = [plan.next_step(desired(state), record, False) for state in ("Running", "Paused", "Stopped")]
    assert steps == [to_run, to_pause, to_stop]
    for fields, node_suspended in ((EXPIRED, False), ({"orphaned": True}, False), ({}, True)):
        assert plan.next_step(desired(**fields), record, node_suspended) is to_rest


@pytest.mark.parametrize(
    ("wanted", "record", "step"),
    [
        (desired(**OVER_QUOTA), NEW, Step.FETCH),
        (desired(**OVER_QUOTA), PREPARED, None),
        (desired(**OVER_QUOTA), PAUSED, None),
        (desired("Paused", **OVER_QUOTA), RUNNING, Step.PAUSE),
        (desired(**PROBED), RUNNING, Step.PROBE),
        (desired(**PROBED), RUNNING.with_probe_passed(Probe.model_validate(PROBE)), None),
        (desired("Paused", **PROBED), RUNNING, Step.PAUSE),
        (desired("Paused", **PROBED), TO_BE_PAUSED, Step.PROBE),
        (desired("Paused", **PROBED), TO_BE_PAUSED.paused(CHECKPOINT, before_ready=True), Step.RESTORE),
        (desired("Paused", **PROBED), TO_BE_PAUSED.paused(CHECKPOINT, before_ready=False), None),
        (desired(setup=["make"]), BOOTING, Step.BUILD),
        (desired(setup=["make"], **PROBED), RUNNING, Step.PROBE),
    ],
)
def test_quotas_probes_and_builds(wanted, record, step):
    assert plan.next_step(wanted, record, False) is step


@pytest.mark.parametrize(
    ("start", "fields", "record", "pending"),
    [
        (Start.FIRST_BOOT, {}, PREPARED, None),
        (Start.FIRST_BOOT, HOOKED, PREPARED, None),
        (Start.FIRST_BOOT, {"setup": ["make"]}, PREPARED, Start.FIRST_BOOT),
        (Start.BOOT, {"guest": {"user": "nobody"}}, STOPPED, Start.BOOT),
        (Start.COPY, HOOKED, COPIED, Start.COPY),
        (Start.RESUME, {"guest": {"user": "nobody"}}, PAUSED, None),
        (Start.RESUME, HOOKED, PAUSED, Start.RESUME),
        (Start.RESUME, HOOKED, BOOTING.paused(CHECKPOINT, before_ready=True), Start.FIRST_BOOT),
    ],
)
def test_a_start_is_followed_by_setup_only_if_there_is_any(start, fields, record, pending):
    assert plan.pending_setup(start, desired(**fields), record) is pending


@pytest.mark.parametrize(
    ("fields", "record", "is_open"),
    [
        ({}, RUNNING, True),
        (SHUT, RUNNING, False),
        ({"guest": {"network": {"egress": OPEN | {"denyOtu": []}}}}, RUNNING, False),
        ({"setup": ["make"], "setupEgress": OPEN} | SHUT, BOOTING, True),
        ({"setup": ["make"], "setupEgress": OPEN} | SHUT, BOOTING.with_script_done(), False),
    ],
)
def test_egress_follows_the_spec_and_the_build_and_closes_on_an_unknown_field(fields, record, is_open):
    assert (plan.limits(desired(**fields), record).egress != CLOSED) is is_open


UP = {"has_vm": True, "vm_alive": True, "claimed": MACHINE.size}
FAILING = {"problem": Problem(reason="CaptureFailed", message="")}
STALLED = {"problem": Problem(reason="CheckpointCorrupt", message="", stalled=True)}


@pytest.mark.parametrize(
    ("wanted", "record", "live", "phase", "reason", "settled", "takes_cpu"),
    [
        (desired(), NEW, {}, "Creating", None, False, True),
        (desired("Stopped"), PREPARED, {}, "Stopped", None, True, False),
        (desired(**OVER_QUOTA), PREPARED, {}, "Pending", None, True, False),
        (desired(), BOOTING, UP, "Creating", None, False, True),
        (desired(), RUNNING, UP, "Running", None, True, True),
        (desired(), RUNNING, UP | {"limits_pending": True}, "Running", None, False, True),
        (desired(), RUNNING, UP | {"vm_alive": False}, "Failed", None, False, True),
        (desired(), RUNNING, UP | {"frozen_for_space": True}, "Running", "StoreFull", False, True),
        (desired(**PROBED), RUNNING, UP, "Running", "ProbePending", False, True),
        (desired("Paused"), RUNNING, UP, "Pausing", None, False, True),
        (desired("Paused"), RUNNING, UP | FAILING, "Running", "CaptureFailed", False, True),
        (desired("Paused"), PAUSED, UP | {"step": Step.PAUSE}, "Pausing", None, False, True),
        (desired("Paused"), PAUSED, {}, "Paused", None, True, False),
        (desired("Paused"), PAUSED, {"node_suspended": True}, "Paused", None, True, False),
        (desired(), PAUSED, {"node_suspended": True}, "Paused", "NodeSuspended", False, False),
        (desired(), PAUSED, {}, "Resuming", None, False, True),
        (desired(), PAUSED, STALLED, "Paused", "CheckpointCorrupt", False, False),
        (desired(), RESUMING, UP, "Resuming", None, False, True),
        (desired("Stopped"), STOPPING, UP, "Stopping", None, False, True),
    ],
)
def test_what_the_operator_is_told(wanted, record, live, phase, reason, settled, takes_cpu):
    seen = observe(wanted, record, Live(**live))
    assert (seen.phase, seen.problem and seen.problem.reason) == (phase, reason)
    assert (seen.settled, seen.load.cpu > 0) == (settled, takes_cpu)
    assert bool(seen.checkpoint) is (record.stage is Stage.PAUSED)


def test_a_capture_that_began_and_did_not_end_leaves_no_baseline():
    begun = RESUMING.capture_begun(reserved_bytes=5)
    assert (begun.baseline_known, begun.maps_checkpoint, begun.reserved_bytes) == (False, True, 5)
    ended = begun.captured(CHECKPOINT)
    assert (ended.baseline_known, ended.maps_checkpoint, ended.reserved_bytes) == (True, False, 0)


@pytest.mark.parametrize(
    "transition",
    [
        lambda: STOPPED.paused(CHECKPOINT, before_ready=False),
        lambda: PAUSED.booted(VM, MACHINE.size, None),
        lambda: PAUSED.stopped(),
        lambda: RUNNING.restored(VM, None),
        lambda: RUNNING.memory_discarded(),
    ],
)
def test_no_transition_drops_memory_by_mistake(transition):
    with pytest.raises(ValueError, match="cannot go from"):
        transition()


@pytest.mark.parametrize(
    ("record", "with_memory", "without_memory"),
    [
        (NEW, None, None),
        (PREPARED, Step.PACK, Step.PACK),
        (COPIED, None, Step.RESTORE),
        (BOOTING, Step.PAUSE, Step.STOP),
        (RUNNING, Step.PAUSE, Step.STOP),
        (PAUSED, None, Step.RESTORE),
        (STOPPING, Step.STOP, Step.STOP),
        (STOPPED, Step.PACK, Step.PACK),
        (STOPPED.packed(CHECKPOINT), None, None),
        (LOST, Step.PACK, Step.PACK),
    ],
)
def test_one_that_is_leaving_only_comes_to_rest_and_a_replica_only_arrives(
    record, with_memory, without_memory
):
    for leaving, step in (("WithMemory", with_memory), ("WithoutMemory", without_memory)):
        assert plan.next_step(desired(leaving=leaving), record, node_suspended=False) is step
        assert observe(desired(leaving=leaving), record, Live(vm_alive=True)).can_leave == (not step)
    assert plan.next_step(desired(replica=True), record, False) is (Step.ARRIVE if record is NEW else None)


def test_an_arriving_record_keeps_all_that_is_not_about_its_node():
    theirs = SAMPLE.model_copy(update={"stage": Stage.PAUSED})
    arrived = NEW.arrived(theirs, CHECKPOINT, theirs.machine)
    local = {"vm", "maps_checkpoint", "baseline_known", "reserved_bytes", "lacks_after_restore"}
    assert (arrived.model_dump(exclude=local), arrived.vm) == (theirs.model_dump(exclude=local), None)
    assert set(_PORTABLE) == SandboxRecord.model_fields.keys() - local - {"stage", "machine", "checkpoint"}
    with pytest.raises(ValueError, match="cannot arrive as Running"):
        NEW.arrived(RUNNING, CHECKPOINT, MACHINE)


@pytest.mark.parametrize(
    ("policy", "exit_code", "fields", "step"),
    [
        (None, 1, {}, None),
        ("Never", 1, {}, None),
        ("OnFailure", 0, {}, None),
        ("OnFailure", 137, {}, Step.RESTART),
        ("Always", None, {}, None),
        ("Always", 0, {}, Step.RESTART),
        ("Always", 0, {"state": "Paused"}, Step.PAUSE),
        ("Always", 0, EXPIRED, Step.PAUSE),
        ("Always", 1, {"setup": []}, None),
    ],
)
def test_when_a_command_is_restarted(policy, exit_code, fields, step):
    wanted = desired(guest={"restartPolicy": policy}, **fields)
    assert plan.next_step(wanted, RUNNING.with_exit_code(exit_code), node_suspended=False) is step


def test_the_wait_for_a_restart_doubles_and_begins_anew_after_a_long_run():
    now = 0
    backoff, waits = Backoff(lambda: now), []
    for run in [0] * 11 + [599, 600]:
        now += run
        waits.append(backoff.seconds_left())
        now += waits[-1]
        assert backoff.seconds_left() == 0
        backoff.started()
    assert waits == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300, 1]
