"""The server for `run_code`, on this machine, with a real kernel and E2B's own client."""

import base64
import os
import signal
import socket
import subprocess
import sys

import e2b
import pytest
from e2b_code_interpreter import Sandbox
from packaging.version import Version

from emberbox.interpreter import launch
from emberbox_local.ports import is_listening
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("interpreter")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def sandbox(home):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *launch.command(port, str(home / "environment"))[1:]]
    with subprocess.Popen(command, cwd=home, env=os.environ | {"HOME": str(home)}, process_group=0) as server:
        try:
            eventually(lambda: is_listening(port), 120)
            config = e2b.ConnectionConfig(sandbox_url=f"http://127.0.0.1:{port}")
            yield (
                opened := Sandbox(
                    sandbox_id="id",
                    envd_version=Version("0.6.4"),
                    envd_access_token=None,
                    sandbox_domain="localhost",
                    connection_config=config,
                )
            )
            for each in opened.list_code_contexts():
                opened.remove_code_context(each)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_state_output_and_errors(sandbox):
    heard = []
    first = sandbox.run_code(
        "import sys; x = 6; print('é'); print('no', file=sys.stderr)", on_stdout=heard.append
    )
    assert ([each.line for each in heard], first.logs.stderr, first.results) == (["é\n"], ["no\n"], [])
    second = sandbox.run_code("x * 7")
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
    error = sandbox.run_code("def f(): return 1 / 0\nf()").error
    assert (error.name, error.value, "return 1 / 0" in error.traceback) == (
        "ZeroDivisionError",
        "division by zero",
        True,
    )
    assert sandbox.run_code("input()").error.name == "StdinNotImplementedError"


def test_rich_results(sandbox):
    (plot,) = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    (frame,) = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, None]})").results
    assert (frame.data, "<table" in frame.html) == ({"a": [1, None]}, True)
    assert sandbox.run_code("{'a': [1]}").results[0].json == {"a": [1]}


def test_variables_of_one_call_and_of_the_sandbox(sandbox, home):
    show = "import os; os.environ.get('A')"
    (home / "environment").write_bytes(b"A=sandbox\0")
    assert [sandbox.run_code(show, envs=each).text for each in ({"A": "call"}, None)] == ["call", "sandbox"]
    (home / "environment").write_bytes(b"B=copy\0")
    assert sandbox.run_code(show).text is None


def test_a_time_out_interrupts_the_code_and_keeps_the_variables(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("kept = 1\nwhile True: pass", timeout=2)
    assert sandbox.run_code("kept", timeout=30).text == "1"


def test_code_has_time_to_clean_up_after_an_interrupt_and_gets_another_if_it_goes_on(sandbox):
    code = "import time\ntry: time.sleep(600)\nfinally: time.sleep(1); is_clean = True; time.sleep(600)"
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code(code, timeout=2)
    assert sandbox.run_code("is_clean", timeout=50).text == "True"


def test_contexts_are_apart_and_outlive_their_kernels(sandbox, tmp_path):
    other = sandbox.create_code_context(cwd=str(tmp_path))
    sandbox.run_code("y = 1", context=other)
    assert sandbox.run_code("y").error.name == "NameError"
    sandbox.restart_code_context(other)
    assert sandbox.run_code("y", context=other).error.name == "NameError"
    assert sandbox.run_code("import os; os._exit(1)", context=other).error.name == "KernelDied"
    assert sandbox.run_code("import os; os.getcwd()", context=other).text == str(tmp_path)
    sandbox.remove_code_context(other)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=other)
    with pytest.raises(e2b.SandboxException, match=r"no Jupyter kernel for javascript. It has: python"):
        sandbox.run_code("1", language="js")
