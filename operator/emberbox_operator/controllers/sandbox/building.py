"""What sets a builder apart: a Sandbox in which a Checkpoint builds its template."""

from emberbox_api.checkpoint import Checkpoint, Template
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_api.steps import Stage
from emberbox_node.wire import Build
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import Key, key_of, namespace_key


def checkpoint_of(ctx: Context, sandbox: Sandbox) -> Checkpoint | None:
    """Return the Checkpoint that this sandbox builds, if one owns it."""
    owner = sandbox.metadata.controller
    if not owner or owner.kind != Kind.CHECKPOINT:
        return None
    body = ctx.cache.get(Key(owner.kind, sandbox.metadata.namespace, owner.name))
    if not body or body["metadata"]["uid"] != owner.uid:
        raise WaitError(Reason.SOURCE_NOT_FOUND, f"Checkpoint {owner.name}, which owns it, is gone.")
    return Checkpoint.model_validate(body)


def template_of(ctx: Context, sandbox: Sandbox) -> Template | None:
    return checkpoint.spec.source.template if (checkpoint := checkpoint_of(ctx, sandbox)) else None


def desired_fields(ctx: Context, sandbox: Sandbox, checkpoint: Checkpoint | None) -> dict[str, object]:
    if not checkpoint or not (template := checkpoint.spec.source.template):
        return {}
    if not (namespace := ctx.watch(key_of(sandbox), namespace_key(sandbox.metadata.namespace))):
        raise WaitError
    build = Build(
        log=checkpoint.metadata.uid,
        scope=namespace["metadata"]["uid"],
        stages=stages_of(template),
        wait_for=template.wait_for,
    )
    return {"build": build, "contexts": template.contexts or None}


def stages_of(template: Template) -> list[Stage]:
    """With the template itself as the last, whose name no step can use."""
    own = Stage(name="template", image=template.image, steps=template.steps)
    return [*(template.stages or ()), own] if template.steps else []
