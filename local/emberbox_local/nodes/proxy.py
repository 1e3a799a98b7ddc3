"""Passing the user's HTTP proxy on to an agent, which neither sudo nor QEMU does."""

import re
import shlex

from emberbox_api.proxies import proxy_variable

_ON_LOOPBACK = r"(^|//|@)(localhost|127\.0\.0\.1)(?=(:\d+)?/?$)"


def exports(this_machine: str, registry: str) -> str:
    """Return shell exports for a node that reaches our loopback and the registry at these addresses."""
    variables = {
        name: re.sub(_ON_LOOPBACK, rf"\g<1>{this_machine}", proxy_variable(name))
        for name in ("HTTPS_PROXY", "HTTP_PROXY")
    }
    variables["NO_PROXY"] = f"{proxy_variable('NO_PROXY')},{registry}"
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
