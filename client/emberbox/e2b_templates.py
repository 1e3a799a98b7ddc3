"""E2B's two default templates, and what every template of E2B's begins with."""

from emberbox.interpreter import launch
from emberbox.resources import manifests
from emberbox_api.ingress import INTERPRETER_PORT
from emberbox_api.kube import Json
from emberbox_api.names import DEFAULT_TEMPLATE_LABEL, Kind

BASE, INTERPRETER = "base", "code-interpreter-v1"
USER = "user"

# Each word is a program, and then its package if that has another name.
_INSTALL = """
for each; do command -v "${each%:*}" >/dev/null || missing="$missing ${each#*:}"; done
[ -n "$missing" ] || exit 0
if command -v apt-get >/dev/null; then
    apt-get update &&
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $missing ca-certificates
elif command -v apk >/dev/null; then apk add --no-cache $missing
elif command -v dnf >/dev/null; then dnf install -y $missing
else false; fi || echo "Going on without:$missing"
"""
# By hand, since images differ in their tools for this, and some have none.
_ADD_ACCOUNT = """
set -e
name=$1 id=1000
if ! cut -d: -f1 /etc/passwd | grep -qxF -- "$name"; then
    while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "$name:*:$id:$id::/home/$name:$(command -v bash || echo /bin/sh)" >>/etc/passwd
    echo "$name:x:$id:" >>/etc/group
    [ ! -e /etc/shadow ] || echo "$name:*:::::::" >>/etc/shadow
    mkdir -p "/home/$name"
    [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$name"
    chown -R "$id:$id" "/home/$name"
fi
mkdir -p /etc/sudoers.d
echo "$name ALL=(ALL:ALL) NOPASSWD: ALL" >>/etc/sudoers.d/e2b
chmod 440 /etc/sudoers.d/e2b
"""
_INSTALL_KERNEL = """
python3 -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@" ||
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "$@"
"""
_TOOLS = ("bash", "sudo", "curl", "git", "pgrep:procps")
_KERNEL = ("ipykernel", "matplotlib", "pandas")
_LANGUAGES = ("python3", "node:nodejs", "npm")


def add_account(name: str) -> Json:
    """A step for an account with a home and sudo."""
    return _as_root(f"add the account {name}"[:100], _ADD_ACCOUNT, name)


def first_steps(with_languages: bool) -> list[Json]:
    install = _as_root("install what E2B's images have", _INSTALL, *_TOOLS, *_LANGUAGES * with_languages)
    return [install, add_account(USER), {"user": USER}, {"workingDir": f"/home/{USER}"}]


def default(name: str, image: str) -> Json:
    """The template `base` or `code-interpreter-v1`."""
    template = {"image": image, "steps": (steps := first_steps(with_languages=True))}
    if name == BASE:
        return template
    return template | {
        "steps": [*steps, _as_root("install ipykernel, matplotlib and pandas", _INSTALL_KERNEL, *_KERNEL)],
        "resources": {"memory": "1Gi"},
        "command": ["env", "EMBERBOX_PRELOAD=1", *launch.command(INTERPRETER_PORT)],
        "waitFor": f"grep -qi ':{INTERPRETER_PORT:04x} 0*:0000 0a' /proc/net/tcp",
        "hooks": {"afterRestore": launch.SHARE_ENVIRONMENT},
    }


def manifest(name: str, template: Json) -> Json:
    return manifests.manifest(
        Kind.CHECKPOINT, name, name, {"source": {"template": template}}, {DEFAULT_TEMPLATE_LABEL: "true"}
    )


def _as_root(name: str, script: str, *arguments: str) -> Json:
    return {
        "name": name,
        "user": "root",
        "shell": ["sh", "-c", script, "sh", *arguments[:-1]],
        "run": arguments[-1],
    }
