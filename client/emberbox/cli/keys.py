"""`api-key`, for administrators: the keys of the E2B API."""

from enum import StrEnum
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated

import typer

from emberbox.cli import options, printing
from emberbox.cli.options import command, print_stderr
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import API_KEY_LABEL, E2B_ROLE, GATEWAY, SYSTEM_NAMESPACE

if TYPE_CHECKING:
    from emberbox_api.kube import Json, Kube

_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_DESCRIPTION_LIMIT = 200


class Action(StrEnum):
    CREATE = "create"
    LIST = "list"
    REVOKE = "revoke"


@command("api-key", without=("wait",))
async def api_key(
    config: Config,
    action: Action,
    id: Annotated[str | None, typer.Argument(help="The key to revoke, as `list` shows it.")] = None,
    description: Annotated[str, typer.Option(help="What a new key is for.")] = "",
    all_namespaces: options.AllNamespaces = False,
) -> None:
    """Create, list or revoke a namespace's keys to the E2B API."""
    from emberbox import _api

    if (id is not None) != (action is Action.REVOKE):
        raise EmberboxError("revoke takes the id of a key, and the other actions take none")
    if all_namespaces and action is not Action.LIST:
        raise EmberboxError("only list takes --all-namespaces")
    if len(description) > _DESCRIPTION_LIMIT or not description.isprintable():
        raise EmberboxError(f"give a description of up to {_DESCRIPTION_LIMIT} printable characters")
    kube, namespace = await _api.connect(config)
    with _api.sdk_errors():
        gateway = (await kube.request("GET", f"{_RBAC}/clusterrolebindings/{GATEWAY}"))["subjects"]
        keys = _Keys(kube, namespace, gateway)
        if action is Action.CREATE:
            await keys.create(description)
        elif id is not None:
            await keys.revoke(id)
        else:
            rows = [
                (
                    _id(each),
                    metadata["labels"][API_KEY_LABEL],
                    metadata["creationTimestamp"],
                    _description(each),
                )
                for each in await keys.list(all_namespaces)
                for metadata in [each["metadata"]]
            ]
            if not rows:
                print_stderr("There are no keys.")
            printing.table(("ID", "NAMESPACE", "CREATED", "DESCRIPTION"), rows)


def _id(record: "Json") -> str:
    return str(record["metadata"]["name"].rpartition("-")[2])


def _description(record: "Json") -> str:
    return str(record.get("data", {}).get("description", ""))


class _Keys:
    def __init__(self, kube: "Kube", namespace: str, gateway: "list[Json]") -> None:
        from emberbox_api.kube import segment

        self._kube, self._namespace, self._gateway = kube, segment(namespace), gateway
        self._system_namespace = gateway[0].get("namespace", SYSTEM_NAMESPACE)
        self._records = f"/api/v1/namespaces/{self._system_namespace}/configmaps"
        self._bindings = f"{_RBAC}/namespaces/{self._namespace}/rolebindings"

    async def create(self, description: str) -> None:
        from emberbox_api import api_keys

        namespace = await self._kube.request("GET", f"/api/v1/namespaces/{self._namespace}")
        await self._opt_in(api_keys.opt_in(self._namespace, self._gateway))
        record = api_keys.record(key := api_keys.new_key(), namespace, self._system_namespace, description)
        await self._kube.request("POST", self._records, record)
        print_stderr(
            f"Key {_id(record)} controls every sandbox in {self._namespace}. It is shown only this once."
        )
        print(key)

    async def revoke(self, id: str) -> None:
        records = {_id(each): each["metadata"]["name"] for each in await self.list()}
        if id not in records:
            raise EmberboxError(f"namespace {self._namespace} has no key with that id: see `api-key list`")
        await self._kube.request("DELETE", f"{self._records}/{records[id]}")
        print(f"Revoked {id}.")
        if len(records) == 1 and await self._kube.find(binding := f"{self._bindings}/{E2B_ROLE}"):
            await self._kube.request("DELETE", binding)
            print_stderr(f"That was the last, so the gateway may no longer write in {self._namespace}.")

    async def list(self, all_namespaces: bool = False) -> "list[Json]":
        selector = API_KEY_LABEL if all_namespaces else f"{API_KEY_LABEL}={self._namespace}"
        pages = self._kube.pages(self._records, labelSelector=selector)
        return [item async for page in pages for item in page["items"]]

    async def _opt_in(self, binding: "Json") -> None:
        from emberbox_api.kube import KubeError

        try:
            await self._kube.request("POST", self._bindings, binding)
            print_stderr(f"The gateway may now write in {self._namespace}, by the RoleBinding {E2B_ROLE}.")
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            found = await self._kube.request("GET", f"{self._bindings}/{E2B_ROLE}")
            is_named = all(each in found.get("subjects", ()) for each in self._gateway)
            if not is_named or found["roleRef"] != binding["roleRef"]:
                raise EmberboxError(
                    f"the RoleBinding {E2B_ROLE} does not give this gateway its role, so a key would not "
                    f"work: run `kubectl -n {self._namespace} delete rolebinding {E2B_ROLE}`, and try again"
                ) from None
