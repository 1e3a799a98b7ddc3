"""E2B's default templates, after `emberbox up` and `emberbox env` and nothing else."""

import asyncio
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import e2b
import e2b_code_interpreter
import pytest
from mcp import Client, StdioServerParameters

from emberbox import CopiedCredentialsWarning, Sandbox
from tests.support.local import BIN, emberbox, new_home

PNG = b"\x89PNG"
QUICKSTART = Path(__file__).parents[2] / "examples/e2b_quickstart.py"

# The first also waits for the templates to be built, which can take an emulated node ten minutes.
pytestmark = [pytest.mark.xdist_group("default templates"), pytest.mark.timeout(1800)]


@pytest.fixture(scope="module", autouse=True)
def home(workspace):
    with new_home(workspace) as home:
        emberbox(home, "up", "--offline")
        exported = emberbox(
            home, "-ec", f'eval "$({shlex.quote(str(BIN))}/emberbox env)"; env -0', program="sh"
        )
        with mock.patch.dict(os.environ, (each.split("=", 1) for each in exported.split("\0") if each)):
            yield home


def test_the_quick_starts_run(home, tmp_path):
    said = emberbox(home, "-ec", 'cd "$0"; exec "$@"', tmp_path, sys.executable, QUICKSTART, program="sh")
    assert said.split() == ["user", "/home/user", "root", "42", "204"]
    assert (tmp_path / "squares.png").read_bytes().startswith(PNG)


def test_code_keeps_its_state_for_each_client_and_in_a_fork():
    with e2b_code_interpreter.Sandbox.create(envs={"A": "a"}, timeout=900) as notebook:
        printed = []
        notebook.run_code("import os, random; x = 6; print(os.environ['A'])", on_stdout=printed.append)
        assert [each.line for each in printed] == ["a\n"]
        error = notebook.run_code("x / 0").error
        assert (error.name, "----> 1" in error.traceback) == ("ZeroDivisionError", True)
        (table,) = notebook.run_code("import pandas; pandas.DataFrame({'n': [x]})").results
        assert (table.data, "<table" in table.html) == ({"n": [6]}, True)
        with pytest.raises(e2b.TimeoutException):
            notebook.run_code("while True: pass", timeout=2)

        ours = Sandbox(name := notebook.get_info().name)
        with pytest.warns(CopiedCredentialsWarning):
            (child,) = ours.fork()
        with child:
            assert child.run_code("x += 1; x").text == "7"
            assert len({each.run_code("random.random()").text for each in (ours, child)}) == 2

        async def through_mcp():
            server = StdioServerParameters(command=str(BIN / "emberbox"), args=["mcp"], env=dict(os.environ))
            async with Client(server) as client:
                return await client.call_tool("run_code", {"sandbox": name, "code": "x * 7"})

        assert "42" in asyncio.run(through_mcp()).content[0].text


@pytest.mark.long
def test_contexts_are_apart():
    # Each context starts a Jupyter kernel, which can take an emulated node more than E2B's 60 s.
    with e2b_code_interpreter.Sandbox.create(timeout=900, request_timeout=400) as notebook:
        other = notebook.create_code_context(cwd="/tmp")
        assert notebook.run_code("import os; x = os.getcwd(); x", context=other).text == "/tmp"
        assert notebook.run_code("x").error.name == "NameError"
        notebook.restart_code_context(other)
        assert notebook.run_code("x", context=other).error.name == "NameError"
        notebook.remove_code_context(other)
        assert other.id not in [each.id for each in notebook.list_code_contexts()]


@pytest.mark.long
def test_the_methods_for_git():
    with e2b.Sandbox.create() as sandbox:
        git = sandbox.git
        git.configure_user("Tester", "tester@example.com")
        git.init("first", initial_branch="main")
        sandbox.files.write("first/a", "a")
        assert [each.name for each in git.status("first").file_status] == ["a"]
        git.add("first")
        git.commit("first", "Add a")
        git.clone("first", "second")
        assert (git.branches("second").current_branch, sandbox.files.read("second/a")) == ("main", "a")
