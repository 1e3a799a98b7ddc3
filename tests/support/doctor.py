"""`emberbox doctor`, in the test's own process."""

from typer.testing import CliRunner

from emberbox_local.cli import app


def problems(tenant):
    ended = CliRunner().invoke(app, ["doctor", f"--kubeconfig={tenant.kubeconfig}"], catch_exceptions=False)
    found = [line for line in ended.stdout.splitlines() if line.startswith("FAIL")]
    assert (ended.exit_code, ended.stderr) == (bool(found), "")
    return found
