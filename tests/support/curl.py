"""The real curl, as the docs tell users to run it."""

import subprocess

from emberbox_local import system


def curl(*arguments):
    system._require({"curl": "curl"})
    ended = subprocess.run(["curl", "-sS", "--noproxy", "*", *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout
