"""Inherited credentials are in no spec, so a node keeps them too, in case the status is lost.

A node must not be able to name a Secret. So it gets the list as a voucher, which the operator has signed.
"""

import hmac

from pydantic import TypeAdapter

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.credentials import Credential
from emberbox_api.status import PlacedStatus
from emberbox_operator.agents.authorities import Authority
from emberbox_operator.controllers.common.objects import Placed

_LIST = TypeAdapter(list[Credential])


def inherited(obj: Placed) -> list[Credential] | None:
    holder = obj.status if isinstance(obj, Checkpoint) else obj.status.lineage
    return holder.credentials if holder else None


def status_with(obj: Placed, credentials: list[Credential]) -> PlacedStatus:
    if isinstance(obj, Checkpoint):
        return obj.status.model_copy(update={"credentials": credentials})
    lineage = obj.status.lineage and obj.status.lineage.model_copy(update={"credentials": credentials})
    return obj.status.model_copy(update={"lineage": lineage})


def issue(authority: Authority, obj: Placed, credentials: list[Credential]) -> str:
    text = _LIST.dump_json(credentials, exclude_none=True).decode()
    return f"{_signature(authority, obj, text)} {text}"


def redeem(authority: Authority, obj: Placed, voucher: str) -> list[Credential] | None:
    """None unless it was issued for an object of this name."""
    signature, _, text = voucher.partition(" ")
    is_ours = hmac.compare_digest(signature.encode(), _signature(authority, obj, text).encode())
    return _LIST.validate_json(text) if is_ours else None


def _signature(authority: Authority, obj: Placed, text: str) -> str:
    return hmac.digest(authority.stamp_key, f"{obj.kind} {obj.metadata.name} {text}".encode(), "sha256").hex()
