"""The least that any operator does: it watches, and marks each new Sandbox Ready with one patch."""

import asyncio
from datetime import UTC, datetime

from emberbox_api.kube import MERGE_PATCH, Kube, resource_path
from emberbox_api.names import Kind

_WORKERS = 32


async def main() -> None:
    collection, turns = resource_path(Kind.SANDBOX, "default"), asyncio.Semaphore(_WORKERS)

    async def mark(name: str) -> None:
        ready = {"type": "Ready", "status": "True", "reason": "Running", "observedGeneration": 1}
        ready["lastTransitionTime"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        async with turns:
            await kube.request(
                "PATCH", f"{collection}/{name}/status", {"status": {"conditions": [ready]}}, MERGE_PATCH
            )

    async with Kube.connect() as kube, asyncio.TaskGroup() as tasks:
        version = (await kube.request("GET", f"{collection}?limit=1"))["metadata"]["resourceVersion"]
        print("watching", flush=True)
        async for type, body in kube.changes(collection, version):
            if type == "ADDED":
                tasks.create_task(mark(body["metadata"]["name"]))


if __name__ == "__main__":
    asyncio.run(main())
