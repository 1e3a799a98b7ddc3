"""Admits a sandbox: decides its run policy, charges its namespace's quota, and sets its timer.

Nothing here awaits, so no other reconcile can take the same quota between a check and its charge.
"""

from dataclasses import replace
from datetime import datetime

from emberbox_api.sandbox import Hold, PostMortem, Sandbox, State
from emberbox_api.sizes import from_mib
from emberbox_api.status import Reason
from emberbox_node.wire import Inspection, ObservedSandbox
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import Placed, resources_from
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.controllers.sandbox import run_policy
from emberbox_operator.controllers.sandbox.run_policy import RunPolicy
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import key_of, namespace_key, node_key, quota_key
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.quota import Quota
from emberbox_operator.scheduling.sizes import clones_mib, largest_size

_OVER_QUOTA = Hold(reason=Reason.QUOTA_EXCEEDED)
_TO_BE_PARKED = Hold(reason=Reason.NODE_MAINTENANCE, state=State.PAUSED)


def watch_limits(ctx: Context, sandbox: Sandbox) -> Limits:
    """Return the limits of the sandbox's namespace, and reconcile it again when they change."""
    return ctx.default_limits.within(ctx.watch(key_of(sandbox), namespace_key(sandbox.metadata.namespace)))


def check_quota(ctx: Context, sandbox: Sandbox, parent: Placed | None) -> None:
    """Keep a sandbox from getting a node while its namespace has no room for it.

    A copy needs only room for its disk here. It is made at once, and then held until it may run.
    """
    if not (limits := watch_limits(ctx, sandbox)).has_quota:
        return
    quota, uid = ctx.quotas.of(sandbox.metadata.namespace), sandbox.metadata.uid
    resources = resources_from(sandbox, parent)
    size, clones = largest_size(sandbox, resources), clones_mib(sandbox, resources)
    boots = not parent and run_policy.wants_vm(sandbox, None) and not sandbox.status.parked
    if why := (boots and quota.why_no_vm(uid, size, limits)) or quota.why_no_disk(uid, size, limits, clones):
        ctx.cache.subscribe(key_of(sandbox), to=quota_key(sandbox.metadata.namespace))
        raise WaitError(Reason.QUOTA_EXCEEDED, why)


def admit(ctx: Context, sandbox: Sandbox, seen: Observation[ObservedSandbox], now: datetime) -> RunPolicy:
    key, limits = key_of(sandbox), watch_limits(ctx, sandbox)
    maintenance = None
    if seen.node:
        ctx.cache.subscribe(key, to=node_key(seen.node))
        maintenance = ctx.nodes.maintenance(seen.node)
    policy = run_policy.decide(sandbox, seen.observed, limits, maintenance, now)
    if (
        seen.moving
        and seen.moving.reason == Reason.PARKING
        and not policy.hold
        and sandbox.spec.state is State.RUNNING
    ):
        policy = replace(policy, hold=_TO_BE_PARKED, message=seen.moving.message)
    ctx.queue.add_at(key, run_policy.requeue_at(sandbox, policy.clock, now))
    if not limits.has_quota:
        ctx.quotas.stop_counting(key.namespace)
        return policy
    policy = charge(ctx.quotas.of(key.namespace), limits, sandbox, seen, policy)
    if policy.hold == _OVER_QUOTA or policy.disk_capped_at:
        ctx.cache.subscribe(key, to=quota_key(key.namespace))
    return policy


def admit_post_mortem(
    ctx: Context, sandbox: Sandbox, wanted: Inspection | None
) -> tuple[PostMortem | None, str | None]:
    """Charge for the VM in which its node wants to read it. Return what is charged, and any refusal."""
    if not (limits := watch_limits(ctx, sandbox)).has_quota:
        return None, None
    quota, uid = ctx.quotas.of(sandbox.metadata.namespace), sandbox.metadata.uid
    charged = refusal = None
    if wanted and limits.caps_vms:
        refusal = None if wanted.is_admitted else quota.why_no_post_mortem(uid, wanted.size, limits)
        if not refusal:
            charged = PostMortem(cpu=wanted.size.cpu, memory=from_mib(wanted.size.memory_mib))
    quota.charge_post_mortem(uid, charged)
    return charged, refusal


def charge(
    quota: Quota, limits: Limits, sandbox: Sandbox, seen: Observation[ObservedSandbox], policy: RunPolicy
) -> RunPolicy:
    """Bring the sandbox's charges up to date, and return the policy, restricted by what does not fit."""
    uid, observed = sandbox.metadata.uid, seen.observed
    if not seen.node:
        quota.charge_vm(uid, None)
        if not sandbox.status.parked:
            quota.release(uid)
            return policy
    size = largest_size(sandbox, resources := seen.resources(sandbox))
    quota.charge_clones(uid, clones_mib(sandbox, resources))

    # Only growth can be refused. A sandbox that has a node has its first disk, whether that fits or not.
    if (disk := quota.disk.charge_of(uid)) and not quota.disk.fits(uid, size.disk_mib, limits.max_disk):
        policy = replace(policy, disk_capped_at=from_mib(disk))
    else:
        quota.disk.set(uid, max(disk, size.disk_mib))

    if not seen.node:
        return policy
    if not policy.hold and run_policy.wants_vm(sandbox, observed):
        if not (why := quota.why_no_vm(uid, size, limits)):
            quota.charge_vm(uid, size)
            return policy
        policy = replace(policy, hold=_OVER_QUOTA, message=why)
    if observed and observed.has_vm and observed.size:
        # It pays for its VM until that ends. One that was never admitted gains no charge by having a VM.
        if quota.cpu.charge_of(uid):
            quota.charge_vm(uid, observed.size)
    elif run_policy.is_current(sandbox, observed) and policy.hold == sandbox.status.hold:
        # The agent knows that it must start no VM.
        quota.charge_vm(uid, None)
    return policy
