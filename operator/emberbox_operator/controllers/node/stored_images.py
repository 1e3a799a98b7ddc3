"""The bucket's part in a node's questions about images. A node gets only the keys of its own tenants."""

import secrets
from datetime import UTC, datetime

from emberbox_api.durability import Durability
from emberbox_api.sandbox import Sandbox
from emberbox_node.images import Offer, Question, Uploaded
from emberbox_node.tickets import ImageTicket, ImageUploadTicket
from emberbox_node.wire import Feature
from emberbox_operator.bucket.catalog import Catalog
from emberbox_operator.bucket.images import StoredImage
from emberbox_operator.controllers.common.context import Context, ImageUpload
from emberbox_operator.controllers.common.objects import Placed, durability_of, node_of, parse, uid_on_node
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import data_key, images_key, key_of


def object_on(ctx: Context, node: str, uid: str | None) -> Placed | None:
    """If the object's own status puts it there. What a node reports is only its word."""
    if not (body := ctx.cache.get(key) if uid and (key := ctx.nodes.key_of(uid)) else None):
        return None
    obj = parse(body)
    move = obj.status.move if isinstance(obj, Sandbox) else None
    return obj if node in (node_of(obj), move and move.is_under_way and move.to_node) else None


def ticket(ctx: Context, node: str, question: Question) -> ImageTicket | None:
    if not (catalog := _catalog_for(ctx, node)):
        return None
    if question.table and question.blob:
        return _by_blob(ctx, catalog, node, question.table, question.blob, question.damaged_index)
    if not (obj := object_on(ctx, node, question.sandbox)):
        return None
    namespace = obj.metadata.namespace
    for image in _trusted(ctx, catalog, node, namespace):
        if (image.digest, image.repository) == (question.digest, question.repository):
            key = catalog.keyring.for_data(namespace, image.key_id)
            fields = image.model_dump(by_alias=False, include={"table", "blob", "index", "record"})
            return ImageTicket(key=key, namespace=namespace, **fields)
    return None


def upload_for(ctx: Context, node: str, question: Question, offer: Offer) -> ImageUploadTicket | None:
    """An offer is also the sign of a use, which keeps an image that is there."""
    catalog, obj = _catalog_for(ctx, node), object_on(ctx, node, question.sandbox)
    if not catalog or not obj or durability_of(obj) is Durability.NODE:
        return None
    namespace = obj.metadata.namespace
    for image in _trusted(ctx, catalog, node, namespace):
        if _is_same(image, offer):
            if catalog.images.is_aging(image):
                catalog.keep_image(namespace, image.model_copy(update={"record": offer.record}))
            return None
    _forget_ended(ctx)
    if any(
        each.namespace == namespace and _is_same(each.offer, offer) for each in ctx.image_uploads.values()
    ):
        return None
    if not (key_id := catalog.key_id(key_of(obj), uid_on_node(obj))):
        ctx.cache.subscribe(images_key(node), to=data_key(key_of(obj)))
        raise WaitError
    id = secrets.token_hex(16)
    ctx.image_uploads[id] = ImageUpload(node, question.id, namespace, offer, key_id, datetime.now(UTC))
    return ImageUploadTicket(id=id, **dict(catalog.blob_terms(namespace, key_id, [offer.blob])))


def commit(ctx: Context, node: str, uploaded: Uploaded) -> None:
    catalog, upload, now = ctx.catalog, ctx.image_uploads.get(uploaded.upload), datetime.now(UTC)
    if catalog and upload and upload.node == node and now - upload.issued_at < catalog.upload_limit:
        image = StoredImage(
            **dict(upload.offer),
            isolation=sorted(ctx.nodes.known[node].isolation),
            key_id=upload.key_id,
            index=uploaded.index,
            written_at=now,
        )
        catalog.keep_image(upload.namespace, image)


def _catalog_for(ctx: Context, node: str) -> Catalog | None:
    has_bucket = Feature.BUCKET in ctx.nodes.agents[node].inventory.features
    return ctx.catalog if has_bucket and ctx.catalog and ctx.catalog.is_usable else None


def _by_blob(
    ctx: Context, catalog: Catalog, node: str, table: str, blob: str, damaged: str | None
) -> ImageTicket | None:
    """The node can check these bytes itself, so it does not matter who has uploaded them."""
    inventory, asked = ctx.nodes.agents[node].inventory, set()
    for uid, observed in (*inventory.sandboxes.items(), *inventory.checkpoints.items()):
        if observed.namespace in asked or not (obj := object_on(ctx, node, uid)):
            continue
        asked.add(namespace := obj.metadata.namespace)
        if damaged:
            catalog.note_damaged_image(namespace, blob, damaged)
        if found := catalog.index_of(namespace, blob):
            key = catalog.keyring.for_data(namespace, found[0])
            return ImageTicket(key=key, namespace=namespace, table=table, blob=blob, index=found[1])
    return None


def _trusted(ctx: Context, catalog: Catalog, node: str, namespace: str) -> list[StoredImage]:
    isolation = ctx.nodes.known[node].isolation
    return [each for each in catalog.images.of(namespace) if isolation <= set(each.isolation)]


def _is_same(one: Offer, other: Offer) -> bool:
    return (one.digest, one.repository, one.table) == (other.digest, other.repository, other.table)


def _forget_ended(ctx: Context) -> None:
    for id, upload in list(ctx.image_uploads.items()):
        if not (agent := ctx.nodes.reachable(upload.node)) or upload.question not in agent.inventory.answered:
            del ctx.image_uploads[id]
