"""A script that the kernel would refuse as one argument, in this machine's shells."""

import subprocess

import pytest

from emberbox_agent.guest.program import split_long_script

TEXT = "🔥 '$1' \\ \" " * 40_000
SCRIPT = f"# A comment\ncat <<'END'\n{TEXT}\nEND\necho $0 $# \"$@\"; cat; exit 3"


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (["sh", "-c"], [], "sh 0"),
        (["/bin/sh", "-ec"], ["name", "one", "two  words"], "name 2 one two  words"),
        (["bash", "--norc", "-eo", "pipefail", "-c"], [], "bash 0"),
    ],
)
def test_it_runs_as_a_short_one_would(before, after, said):
    argv = split_long_script([*before, SCRIPT, *after])
    result = subprocess.run(argv, input="input", capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (3, f"{TEXT}\n{said}\ninput", "")


@pytest.mark.parametrize(
    "argv",
    [
        ["sh", "-c", "x" * 131_071],
        ["python", "-c", SCRIPT],
        ["sh", "file", "-c", SCRIPT],
        ["sh", "-c", "true", SCRIPT],
        [SCRIPT],
    ],
    ids=["fits", "no shell", "a file's option", "an argument", "a program"],
)
def test_all_else_is_left_alone(argv):
    assert split_long_script(argv) == argv
