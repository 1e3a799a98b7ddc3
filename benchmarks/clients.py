"""What the way through the API server adds to a command, and how quickly the plugin answers."""

import asyncio
import os
import subprocess

from benchmarks.contenders import IMAGE, Agent, Direct
from benchmarks.machines import TRUE, Rig
from benchmarks.results import Results
from emberbox import AsyncSandbox, Config


async def measure(rig: Rig, results: Results) -> None:
    config = Config(kubeconfig=str(rig.cluster.dir.kubeconfig))
    async with (
        await AsyncSandbox.create(image=IMAGE, memory="256Mi", ttl=None, config=config) as sandbox,
        Agent.of(rig.cluster) as agent,
    ):
        direct = Direct(agent.gateway, sandbox._uid or "")
        for each in (sandbox, direct):
            await each.run(TRUE)
        for _ in range(25):
            for name, each in (("exec by the SDK s", sandbox), ("exec at the agent s", direct)):
                # As between the steps of an agent, which is time to have a connection ready.
                await asyncio.sleep(1.2)
                with results.timing(name):
                    await each.run(TRUE, check=True)
        for name, each in (("exec by the SDK", sandbox), ("exec at the agent", direct)):
            for _ in range(25):
                with results.timing(f"{name}, back to back s"):
                    await each.run(TRUE, check=True)

        environment = os.environ | rig.cluster.environment()
        for _ in range(20):
            for word in ("--help", "list"):
                with results.timing(f"kubectl sandbox {word} s"):
                    subprocess.run(
                        ["kubectl", "sandbox", word], env=environment, check=True, capture_output=True
                    )
