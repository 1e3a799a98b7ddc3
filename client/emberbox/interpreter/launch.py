"""How a guest runs the server. Its source goes on the command line, so no image needs to have it."""

from pathlib import Path

ENVIRONMENT_FILE = "/dev/shm/emberbox-environment"
SHARE_ENVIRONMENT = [
    "sh",
    "-c",
    f"umask 077; rm -f {ENVIRONMENT_FILE}; cat /proc/$$/environ >{ENVIRONMENT_FILE}",
]
"""As `afterRestore`, this tells a kernel that was captured warm the variables of its new sandbox."""


def command(port: int, environment_file: str = ENVIRONMENT_FILE) -> list[str]:
    server, startup = (Path(__file__).with_name(f"{name}.py").read_text() for name in ("server", "startup"))
    # `-c` puts the working directory on the path, where a user's file could shadow a library.
    return [
        "python3",
        "-c",
        f"import sys; del sys.path[0]; exec({server!r})",
        str(port),
        startup,
        environment_file,
    ]
