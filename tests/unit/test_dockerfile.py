"""From a Dockerfile and its directory to a template."""

import io
import os
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from emberbox import EmberboxError
from emberbox.building import contexts, dockerfile
from emberbox.building.contexts import Directory
from emberbox.building.sources import Sources
from emberbox_api.checkpoint import Template
from tests.support.builds import write_tree

FILES = {"a.txt": "a", "src/b.py": "b", "src/deep/c.py": "c", "src/d.log": "d"}


@pytest.fixture
def directory(tmp_path):
    return write_tree(tmp_path / "context", FILES)


@pytest.fixture
def translate(directory, tmp_path):
    def translated(text, args=None, secrets=None, target=None):
        sources = Sources(Directory(directory, directory / "Dockerfile"), tmp_path)
        template = dockerfile.to_template(text, sources, args or {}, secrets or {}, target)
        Template.model_validate(template)
        for stage in (template, *template.get("stages", ())):
            stage["steps"] = [
                {k: v for k, v in each.items() if k != "name"} for each in stage.get("steps", ())
            ]
            for copy in (each["copy"] for each in stage["steps"] if "context" in each.get("copy", ())):
                archive = b"".join(sources.contexts[copy["context"]].pieces())
                with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
                    files = (each for each in opened if not each.isdir())
                    copy |= {
                        "context": {
                            each.name: each.linkname or opened.extractfile(each).read() for each in files
                        }
                    }
        return template

    return translated


def env(name, value, kind="env", **more):
    return {kind: {"name": name, "value": value}, **more}


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("run a \\\r\n# a comment\r\n  b\r\nuser x\r\n", [{"run": "a   b"}, {"user": "x"}]),
        ('RUN ["a", "b c"]', [{"run": "b c", "shell": ["a"]}]),
        ('SHELL ["bash", "-c"]\nRUN a $B', [{"run": "a $B", "shell": ["bash", "-c"]}]),
        ("RUN <<EOF\na\nb\nEOF", [{"run": "a\nb\n"}]),
        ("RUN cat <<EOF >f\na\nEOF", [{"run": "cat <<EOF >f\na\nEOF"}]),
        ("RUN --mount=type=cache,target=/c --mount=type=secret,id=absent a", [{"run": "a"}]),
        ("ENV A=\"x y\" B='$A'\nENV C old style", [env("A", "x y"), env("B", "$A"), env("C", "old style")]),
        ("ENV A=1\nENV A=2 B=$A", [env("A", "1"), env("A", "2"), env("B", "1")]),
        ("ENV PATH=/x OLD=$PATH", [env("OLD", "$PATH", expand=True), env("PATH", "/x")]),
        ("ARG V=1.2\nWORKDIR /v${V%.*}", [env("V", "1.2", "arg"), {"workingDir": "/v1"}]),
        (
            "ARG U\nUSER ${U:-app}\nWORKDIR $HOME",
            [{"user": "${U:-app}", "expand": True}, {"workingDir": "$HOME", "expand": True}],
        ),
        ("EXPOSE 80\nLABEL a=b\nCMD a", [{"cmd": ["/bin/sh", "-c", "a"]}]),
        ('ENTRYPOINT ["a"]', [{"entrypoint": ["a"]}, {"cmd": []}]),
        ('CMD ["b"]\nENTRYPOINT ["a"]', [{"cmd": ["b"]}, {"entrypoint": ["a"]}]),
    ],
)
def test_instructions(translate, text, steps):
    assert translate(f"from busybox\n{text}\n")["steps"] == steps


@pytest.mark.parametrize(
    ("text", "copies"),
    [
        ("COPY ./a.txt /x", [{"context": {"a.txt": b"a"}, "from": "a.txt", "to": "/x"}]),
        ("COPY */*.py absent* x/", [{"context": {"src/b.py": b"b"}, "from": "*/*.py", "to": "x/"}]),
        (
            "COPY --chown=app --chmod=600 src/deep .",
            [
                {
                    "context": {"src/deep/c.py": b"c"},
                    "from": "src/deep",
                    "to": ".",
                    "owner": "app",
                    "mode": "600",
                }
            ],
        ),
        ("COPY <<'F' /f\n$A\nF", [{"context": {"F": b"$A\n"}, "from": "*", "to": "/f"}]),
    ],
)
def test_copies(translate, text, copies):
    assert [each["copy"] for each in translate(f"FROM busybox\n{text}\n")["steps"]] == copies


def test_dockerignore_and_symlinks_that_stay_inside(translate, directory):
    write_tree(directory, {".dockerignore": "# no\nsrc\n!src/deep\n.dockerignore\nvenv\n"})
    (directory / "venv").symlink_to("/usr")
    (directory / "link").symlink_to("a.txt")
    whole, followed = translate("FROM busybox\nCOPY . /\nCOPY link /f")["steps"]
    assert whole["copy"]["context"] == {"a.txt": b"a", "link": "a.txt", "src/deep/c.py": b"c"}
    assert followed["copy"]["context"] == {"link": b"a"}


def test_a_context_s_name_follows_content_and_mode_but_not_time(directory):
    def name():
        return contexts.Context({"a": directory / "a.txt"}).name

    before = name()
    os.utime(directory / "a.txt", (1, 1))
    assert name() == before
    (directory / "a.txt").chmod(0o700)
    executable = name()
    (directory / "a.txt").write_text("b")
    assert len({before, executable, name()}) == 3


def test_add_extracts_a_local_archive_and_downloads_a_url(translate, directory, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with tarfile.open(directory / "pack.tgz", "w:gz") as archive:
        archive.add(directory / "a.txt", "inner")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.txt"
            packed, fetched = (
                each["copy"] for each in translate(f"FROM busybox\nADD pack.tgz {url} /x/")["steps"]
            )
            with pytest.raises(EmberboxError, match=r"line 2: .* has the checksum sha256:ca978112"):
                translate(f"FROM busybox\nADD --checksum=sha256:00 {url} /x")
        finally:
            server.shutdown()
    with tarfile.open(fileobj=io.BytesIO(packed["context"]["archive.tar"]), mode="r:") as plain:
        assert (plain.getnames(), packed["extract"], fetched["context"]) == (["inner"], True, {"a.txt": b"a"})


STAGES = """
ARG TAG=1
FROM busybox:$TAG AS base
ARG TAG
HEALTHCHECK --timeout=2m CMD check
FROM base AS Tools
RUN --mount=type=secret,id=token,env=TOKEN --mount=type=secret,id=key make
FROM unused
ONBUILD RUN never
FROM base
COPY --from=tools /out /bin/
COPY --from=alpine /etc/a /etc/b /etc/
"""


def test_only_the_stages_that_are_needed_are_built(translate):
    template = translate(STAGES, {"TAG": "2"}, {"token": "login", "key": "tls/tls.key"})
    tag, (tools, image) = env("TAG", "2", "arg"), template["stages"]
    secrets = [
        {"secretKeyRef": {"name": "login", "key": "token"}, "env": "TOKEN"},
        {"secretKeyRef": {"name": "tls", "key": "tls.key"}, "path": "/run/secrets/key"},
    ]
    assert tools == {
        "name": "tools",
        "image": "busybox:2",
        "steps": [tag, {"run": "make", "secrets": secrets}],
    }
    assert [each["copy"]["stage"] for each in template["steps"][1:]] == [
        "tools",
        image["name"],
        image["name"],
    ]
    assert template["readinessProbe"] == {
        "exec": {"command": ["/bin/sh", "-c", "check"]},
        "timeoutSeconds": 60,
    }
    assert "stages" not in translate(STAGES, target="tools")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ONBUILD RUN a", "ONBUILD is not supported"),
        ("FLY away", "FLY"),
        ("FROM scratch", "FROM scratch is not supported"),
        ("FROM --platform=linux/arm64 busybox", "the only platform"),
        ("RUN --mount=type=bind,target=/a b", "type=bind is not supported"),
        ("RUN --network=none b", "--network is not supported"),
        ("RUN --mount=type=secret,id=a,required b", "give --secret a="),
        ("COPY --parents a.txt /", "--parents is not supported"),
        ("COPY ../secret /", "outside the directory"),
        ("COPY src/../../secret /", "outside the directory"),
        ("COPY out /", "out is a symlink that points outside"),
        ("COPY out/secret /", "out is a symlink that points outside"),
        ("COPY . /", "out is a symlink that points outside"),
        ("COPY absent /", "there is no absent"),
        ("COPY a.txt src /x", "must end in a slash"),
        ("COPY $FROM_IMAGE /", "FROM_IMAGE is needed before the build starts"),
        ("COPY --from=0 a b", "does not come before"),
        ("COPY big /", "the limit is 1Gi"),
        ("ADD git@example.com:a.git /", "use RUN git clone"),
        ("ENV A=$B B=$A", "depend on each other"),
        ("ENV A=${B%.*}", "comes from the image"),
        ('ENV A="b', "quote"),
    ],
)
def test_what_is_refused_names_its_line(translate, directory, text, words):
    (directory / "out").symlink_to("..")
    (directory.parent / "secret").touch()
    os.truncate(write_tree(directory, {"big": ""}) / "big", (1 << 30) * ("big" in text))
    with pytest.raises(EmberboxError, match=f"line 3.*{words}"):
        translate(f"FROM busybox\n\n{text}\n")


def test_a_symlink_to_a_directory_does_not_get_round_dockerignore(translate, directory):
    write_tree(directory, {".dockerignore": "src/d.log\nsrc/deep"})
    (directory / "link").symlink_to("src")
    for text in ("COPY link /a", "COPY link/* /a/"):
        steps = translate(f"FROM a\n{text}")["steps"]
        assert [name for each in steps for name in each["copy"]["context"]] == ["link/b.py"]


def test_an_arg_with_no_value_leaves_the_image_s_variable(translate):
    assert translate("FROM a\nARG PATH\nENV PATH=/x:$PATH")["steps"] == [env("PATH", "/x:$PATH", expand=True)]


def test_a_secret_s_options_have_docker_s_synonyms(translate):
    (step,) = translate("FROM a\nRUN --mount=type=secret,src=n,destination=/n a", secrets={"n": "s/k"})[
        "steps"
    ]
    assert step["secrets"] == [{"secretKeyRef": {"name": "s", "key": "k"}, "path": "/n"}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("COPY <<EOF /a\nit's $PATH\nEOF", "<<'EOF'"),
        ("RUN --mount=type=secret,id=n,uid=1 a", "option uid"),
        ("RUN --mount=type=secret,id=n,target=$HOME/a a", "HOME is needed"),
        ("RUN --mount=type=secret,id=n,target=a a", "absolute"),
        ("RUN --mount=type=secret,id=n,required=True a", "needs the secret"),
        ("ADD --checksum=sha256:00 a.txt /a", "only for a URL"),
    ],
)
def test_what_would_silently_differ_is_refused(translate, text, words):
    with pytest.raises(EmberboxError, match=f"line 2.*{words}"):
        translate(f"FROM a\n{text}\n")
