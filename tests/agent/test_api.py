"""The agent's API: who may call it, and why a late or repeated call is harmless."""

import os
import shutil
import signal

import pytest

from emberbox.errors import EmberboxError
from emberbox_api.names import OPERATOR, Kind
from emberbox_api.sandbox import State
from emberbox_node import tls
from emberbox_node.client import AgentCallError, AgentClient, agent_session
from tests.support.waiting import eventually


def test_a_late_request_changes_nothing(agent, node):
    uid = agent.sandbox()
    early = agent.desired[uid]
    agent.change(uid, State.PAUSED)
    agent.restart()
    with pytest.raises(AgentCallError, match="revision 1 is older than 2"):
        agent.call(agent.operator.put(Kind.SANDBOX, early))
    assert agent.settle(agent.put(agent.desired[uid])).phase == "Paused"

    agent.delete(uid)
    agent.restart()
    with pytest.raises(AgentCallError, match="was deleted"):
        agent.call(agent.operator.put(Kind.SANDBOX, early.model_copy(update={"revision": 9})))


def test_a_source_in_another_namespace_is_not_found(agent):
    agent.problem(agent.request_sandbox(namespace="other", sandbox=agent.sandbox()), "SourceNotFound")


def test_forks_that_ask_during_a_capture_share_the_next(agent, node):
    source = agent.sandbox()
    (vmm,) = node.vmm_pids()
    os.kill(vmm, signal.SIGSTOP)
    children = [agent.request_sandbox(sandbox=source) for _ in range(8)]
    os.kill(vmm, signal.SIGCONT)
    for child in children:
        assert agent.guest(agent.settle(child).uid).hostname() == agent.desired[child].name
    assert len(list((node.store / "checkpoints").iterdir())) == 2


def test_a_command_needs_a_running_sandbox(agent):
    with pytest.raises(EmberboxError, match="not running"):
        agent.guest(agent.sandbox(State.PAUSED)).hostname()


def test_each_caller_may_do_only_its_own_job(agent):
    uid = agent.sandbox()
    with pytest.raises(AgentCallError, match="only emberbox-operator"):
        agent.call(agent.gateway.delete(uid))
    with pytest.raises(AgentCallError, match="403"):
        agent.call(agent.operator.stream(uid, "exec"))


def call_as(agent, identity, node_name):
    async def call():
        async with agent_session(tls.client_context(identity), 10) as session:
            return await AgentClient(session, node_name, agent.node.address).suspend()

    return agent.call(call())


def test_both_sides_check_certificates(agent, node, cluster_dir, tmp_path):
    operator = cluster_dir.agents_authority.client(OPERATOR)
    impostor = shutil.copytree(cluster_dir.authority("other").client(OPERATOR), tmp_path / "impostor")
    shutil.copy(operator / "ca.crt", impostor)
    for identity, name in ((impostor, node.name), (node.identity(), node.name), (operator, "another-node")):
        with pytest.raises(AgentCallError, match="no answer"):
            call_as(agent, identity, name)
    assert call_as(agent, operator, node.name) == []


def test_an_agent_that_knows_its_node_answers_for_no_other(agent, node):
    """With a shared certificate, this alone shows that an address has passed to another node."""

    def is_refused():
        with pytest.raises(AgentCallError) as refusal:
            agent.call(agent.gateway.preflight())
        return "this is the agent of another-node" in str(refusal.value)

    node.configure(nodeName="another-node")
    os.kill(agent.pid(), signal.SIGKILL)
    try:
        eventually(is_refused)
    finally:
        agent.restart(nodeName=node.name)
