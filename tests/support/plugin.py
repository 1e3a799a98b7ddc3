"""`kubectl sandbox` in the test's own process, which saves the start of kubectl and of Python."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from subprocess import CompletedProcess

import pytest

from emberbox.cli import app


def attempt(tenant, verb, *arguments):
    """Not for a command that reads stdin or shows a guest's output, since those use file descriptors."""
    namespace = () if verb in ("gc", "preflight") else ("-n", tenant.namespace)
    words = [verb, *namespace, f"--kubeconfig={tenant.kubeconfig}", *arguments]
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        with pytest.raises(SystemExit) as ended:
            app.run(words)
        # Python does this with a message that is given in place of a status.
        if isinstance(status := ended.value.code, str):
            stderr.write(f"{status}\n")
            status = 1
    return CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())


def run(tenant, *arguments):
    result = attempt(tenant, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def ssh_config(tenant, name):
    """With the host's name that it would have in the namespace `default`."""
    return run(tenant, "ssh", name, "--print-config").replace(f".{tenant.namespace}.emberbox", ".emberbox", 1)
