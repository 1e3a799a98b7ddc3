"""How a request finds its way through the gateway to a guest's port."""

from urllib.parse import urlsplit

from pydantic import Field

from emberbox_api.schema import Model

SANDBOX_HEADER = "Emberbox-Sandbox"
PORT_HEADER = "Emberbox-Port"
TOKEN_HEADER = "Emberbox-Token"
CONTROL_TOKEN_HEADER = "X-Access-Token"
ERROR_HEADER = "Emberbox-Error"
TOKEN_PARAMETER = "emberbox-token"

CONTROL_PORT = 49983
"""On this port of every sandbox the gateway itself answers, in the protocol of E2B's SDKs."""
INTERPRETER_PORT = 49999
"""Where the server for `run_code` listens. The gateway never treats this port as public."""


class Admission(Model):
    """The answer of `sandboxes/token`."""

    id: str
    token: str = Field(repr=False)
    public: bool
    """Whether requests are served without the token too."""
    gateway: str
    """The gateway's URL. Its host name is also the domain of the sandboxes."""

    def url(self, port: int) -> str:
        gateway = urlsplit(self.gateway)
        return f"{gateway.scheme}://{port}-{self.id}.{gateway.netloc}"
