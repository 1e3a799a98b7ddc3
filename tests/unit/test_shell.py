import pytest

from emberbox_local.shell import LocalError, run


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo out; echo no room >&2; exit 1", "no room"),
        ("echo no room; exit 1", "no room"),
        ("exit 3", "it exited with 3"),
        ("kill -KILL $$", "it was ended by signal 9 (Killed)"),
        ("echo working; kill -KILL $$", "it was ended by signal 9 (Killed)\nworking"),
    ],
)
def test_a_program_that_fails_is_named_with_its_cause(script, cause):
    with pytest.raises(LocalError) as raised:
        run("sh", "-c", script)
    assert str(raised.value) == f"sh failed: {cause}"
