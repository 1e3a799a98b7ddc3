"""The templates that every namespace has. Each is built when it is first asked for."""

from http import HTTPStatus

from emberbox import e2b_templates
from emberbox.errors import ApiError, NotReadyError
from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.kube import Json
from emberbox_api.machine import DEFAULT_CPU, DEFAULT_MEMORY
from emberbox_api.names import DEFAULT_TEMPLATE_LABEL, Kind
from emberbox_api.sizes import to_mib
from emberbox_gateway.e2b import catalog
from emberbox_gateway.e2b.catalog import Named
from emberbox_gateway.e2b.tenants import Tenant

NAMES = (e2b_templates.BASE, e2b_templates.INTERPRETER)


class Defaults:
    def __init__(self, image: str | None) -> None:
        self._image = image

    def template(self, name: str) -> Json | None:
        return e2b_templates.default(name, self._image) if self._image and name in NAMES else None

    async def replaceable(self, tenant: Tenant, name: str) -> Named:
        """What has this name, apart from a default template, which a user's own takes the place of."""
        named = await Named.read(tenant, name)
        return Named(name, [each for each in named.builds if not _is_default(each.body)])

    async def resolve(self, tenant: Tenant, reference: str, cpu: int | None, memory_mib: int | None) -> Json:
        """Return the Checkpoint that a sandbox is to start from. A default template comes in any size."""
        name, tag = catalog.split(reference)
        found = (await Named.read(tenant, name)).find(tag) if name else None
        if found and not _is_default(found.body):
            return found.body
        if tag not in (None, catalog.DEFAULT_TAG) or not (template := self.template(name)):
            raise catalog.not_found(tenant, reference)
        usual = DEFAULT_CPU, to_mib(template.get("resources", {}).get("memory", DEFAULT_MEMORY))
        body = found and found.body
        if (size := (cpu or usual[0], memory_mib or usual[1])) != usual:
            name, template["resources"] = (
                f"{name}-{size[0]}x{size[1]}",
                {"cpu": size[0], "memory": f"{size[1]}Mi"},
            )
            body = await tenant.find(Kind.CHECKPOINT, name)
        return await _built(tenant, body or await _created(tenant, name, template))


async def _created(tenant: Tenant, name: str, template: Json) -> Json:
    try:
        return await tenant.create(e2b_templates.manifest(name, template))
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return await tenant.get(Kind.CHECKPOINT, name)


async def _built(tenant: Tenant, body: Json) -> Json:
    """A build outlasts its client. One that has failed is deleted, so that the next request tries again."""
    if "digests" in body["status"]:
        return body
    try:
        return await tenant.wait_until_ready(body)
    except NotReadyError:
        latest = await tenant.find(Kind.CHECKPOINT, body["metadata"]["name"])
        if latest and _is_default(latest) and latest["status"].get("phase") == CheckpointPhase.FAILED:
            await tenant.discard(latest)
        raise


def _is_default(body: Json) -> bool:
    return DEFAULT_TEMPLATE_LABEL in body["metadata"].get("labels", {})
