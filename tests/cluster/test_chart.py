"""What can be known of the chart without a kubelet. `tests/chart/` runs it."""

import json
import os
import subprocess

import pytest
import yaml

from emberbox_agent.settings import Settings
from tests.support import monitoring
from tests.support.monitoring import CHART
from tests.support.tools import helm, program, promtool

pytestmark = pytest.mark.slow

EVERYTHING = [
    "--set=gateway.publicUrl=https://sandboxes.example.com,gateway.ingress.enabled=true",
    "--set=gateway.ingress.tlsSecretName=tls,operator.limits.maxTtl=8h",
    "--set=monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true",
    "--set=monitoring.tokenSecretName=scraper,operator.limits.maxDisk=1Ti,agent.proxy.secretName=proxy",
    "--set=bucket.url=s3://boxes/a,bucket.rootKeySecretName=root,bucket.agent.secretName=writer",
    "--set=bucket.endpoint=https://s3.example.com,bucket.operator.serviceAccountAnnotations.role=all",
    "--set=agent.proxy.httpsProxy=http://me:a$(b)@proxy.example.com:3128",
    r"--set=agent.proxy.noProxy=.example.com\,192.0.2.0/24",
]


@pytest.fixture
def render(tmp_path):
    return lambda *options: helm(os.environ, tmp_path, "template", "emberbox", CHART, *options)


def test_it_renders_the_same_each_time_and_the_api_server_takes_it(render, tenant):
    tenant.kubectl("label", "namespace", tenant.namespace, "pod-security.kubernetes.io/warn=restricted")
    first, second = (render("-n", tenant.namespace, *EVERYTHING) for _ in range(2))
    assert (first.returncode, first.stdout) == (0, second.stdout), first.stderr
    objects = [each for each in yaml.safe_load_all(first.stdout) if "coreos" not in each["apiVersion"]]
    (agent,) = [each for each in objects if each["kind"] == "DaemonSet"]
    # This API server allows no privileged pod.
    assert agent["spec"]["template"]["spec"]["containers"][0]["securityContext"].pop("privileged")
    del agent["spec"]["template"]["spec"]["containers"][0]["volumeMounts"][3]["mountPropagation"]
    command = ["kubectl", "apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f-"]
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    applied = subprocess.run(command, input=listing, env=tenant.environment, capture_output=True, text=True)
    assert applied.returncode == 0, applied.stderr
    warnings = [line for line in applied.stderr.splitlines() if "PodSecurity" in line]
    assert ['container "agent"' in line for line in warnings] == [True]

    (settings,) = [each["data"]["agent.json"] for each in objects if "agent.json" in each.get("data", {})]
    assert Settings.model_validate_json(settings).capacity.cpu == 2
    kept = [each for each in objects if each["kind"] == "CustomResourceDefinition"]
    assert [each["metadata"]["annotations"]["helm.sh/resource-policy"] for each in kept] == ["keep"] * 5


def containers(rendered):
    pods = (each["spec"]["template"]["spec"] for each in rendered if "template" in each.get("spec", {}))
    return {pod["containers"][0]["name"]: pod["containers"][0] | {"volumes": pod["volumes"]} for pod in pods}


def test_each_size_of_node_has_a_share_that_its_agent_requests(render):
    large = r"--set=agent.sizes.shares.M5\.metal.cpu=90,agent.sizes.shares.M5\.metal.memoryMiB=1024"
    objects = list(yaml.safe_load_all(render(large).stdout))
    settings = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"}
    found = {}
    for pod in (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "DaemonSet"):
        (terms,) = pod["affinity"]["nodeAffinity"].values()
        (rule,) = terms["nodeSelectorTerms"][0]["matchExpressions"]
        share = json.loads(settings[pod["volumes"][0]["configMap"]["name"]]["agent.json"])["capacity"]["cpu"]
        found[rule["operator"], *rule["values"]] = share, pod["containers"][0]["resources"]["requests"]["cpu"]
    assert found == {("NotIn", "M5.metal"): (2, "2250m"), ("In", "M5.metal"): (90, "90250m")}


def test_a_network_policy_opens_each_port_that_a_pod_serves(render):
    objects = list(yaml.safe_load_all(render(*EVERYTHING).stdout))
    opened = {
        each["metadata"]["name"]: {rule["ports"][0]["port"] for rule in each["spec"]["ingress"]}
        for each in objects
        if each["kind"] == "NetworkPolicy"
    }
    assert opened == {
        f"emberbox-{name}": {each["containerPort"] for each in containers(objects)[name]["ports"]}
        for name in ("operator", "gateway")
    }


def test_only_the_agent_is_given_the_proxy(render):
    found = containers(yaml.safe_load_all(render(*EVERYTHING).stdout))
    assert {each["name"]: each["value"] for each in found["agent"]["env"][1:]} == {
        # A kubelet turns $$ into $.
        "HTTPS_PROXY": "http://me:a$$(b)@proxy.example.com:3128",
        "NO_PROXY": ".example.com,192.0.2.0/24",
    }
    assert found["agent"]["envFrom"] == [{"secretRef": {"name": "proxy"}}]
    assert ["proxy" in json.dumps(found[name]).lower() for name in ("operator", "gateway")] == [False] * 2
    assert "--max-disk=1Ti" in found["operator"]["command"]


def test_only_the_operator_is_given_the_root_key_and_each_has_its_own_login(render):
    objects = list(yaml.safe_load_all(render(*EVERYTHING).stdout))
    found = containers(objects)
    secrets = {
        name: {each.get("secret", {}).get("secretName") for each in found[name]["volumes"]}
        & {"root", "writer"}
        for name in found
    }
    assert secrets == {"operator": {"root"}, "agent": {"writer"}, "gateway": set()}
    (flag,) = [each for each in found["operator"]["command"] if each.startswith("--bucket=")]
    (settings,) = [each["data"]["agent.json"] for each in objects if "agent.json" in each.get("data", {})]
    common = {"url": "s3://boxes/a", "endpoint": "https://s3.example.com"}
    assert json.loads(flag.partition("=")[2]) == common
    assert json.loads(settings)["bucket"] == common | {"credentials": "/run/bucket"}
    accounts = {
        each["metadata"]["name"]: each["metadata"] for each in objects if each["kind"] == "ServiceAccount"
    }
    assert accounts["emberbox-operator"]["annotations"] == {"role": "all"}


def test_the_agent_and_the_monitor_share_the_metrics_token(render):
    objects = list(yaml.safe_load_all(render(*EVERYTHING).stdout))
    (endpoint,) = next(each for each in objects if each["kind"] == "ServiceMonitor")["spec"]["endpoints"]
    sent, agent = endpoint["authorization"]["credentials"], containers(objects)["agent"]
    (volume,) = [
        each for each in agent["volumes"] if each.get("secret", {}).get("secretName") == sent["name"]
    ]
    (mount,) = [each for each in agent["volumeMounts"] if each["name"] == volume["name"]]
    (settings,) = [each["data"]["agent.json"] for each in objects if "agent.json" in each.get("data", {})]
    assert json.loads(settings)["metricsTokenFile"] == f"{mount['mountPath']}/{sent['key']}"


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("agent.sandbox.cpu=8", "sandbox"),
        ("gateway.publicUrl=example.com", "publicUrl"),
        ("gateway.ingress.enabled=true", "publicUrl"),
        ("certificateLifetime=1h", "certificateLifetime"),
        ("agent.settings.data=/mnt/disk", "data"),
        ("agent.settings.capacity.memory=1Ti", "memory"),
        ("agent.settings.network.alsoDney={10.0.0.0/8}", "alsoDney"),
        ("operator.limits.maxTtl=0s", "maxTtl"),
        ("operator.limits.maxDisk=1TB", "maxDisk"),
        ("agent.proxy.httpsProxy=socks5://proxy.example.com", "httpsProxy"),
        ("image.repository=emberbox:1", "repository"),
        ("gateway.publicPort=8443", "gateway.port, gateway.publicPort and gateway.metricsPort must differ"),
        ("bucket.url=s3://boxes", "rootKeySecretName"),
        ("bucket.url=boxes", "url"),
        ("gateway.metricsPort=8080", "must differ"),
        ("agent.metricsPort=7447", "agent.metricsPort cannot be 7447"),
    ],
)
def test_a_bad_value_is_named(render, value, named):
    assert named in render(f"--set={value}").stderr


def test_each_setting_of_the_agent_is_the_chart_s_or_the_administrator_s(render):
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]["agent"]["properties"]
    allowed = schema["settings"]["properties"]
    objects = yaml.safe_load_all(render(*EVERYTHING).stdout)
    (files,) = [each["data"] for each in objects if "agent.json" in each.get("data", {})]
    own = json.loads(files["agent.json"])
    left_out = set()
    for field in Settings.model_fields.values():
        if parts := getattr(field.annotation, "model_fields", None):
            known = {*allowed[field.alias]["propertyNames"]["enum"], *own.get(field.alias, ())}
            left_out |= known ^ {each.alias for each in parts.values()}
        elif (field.alias in allowed) == (field.alias in own):
            left_out.add(field.alias)
    assert left_out == {"port", "peerPort", "nodeName", "reservedMemory"}


def test_the_alerts_and_the_workflow_pass_their_linters(tmp_path):
    rules = [
        {"record": f"panel{number}", "expr": each} for number, each in enumerate(monitoring.expressions())
    ]
    text = json.dumps({"groups": [{"name": "all", "rules": rules}]})
    (tmp_path / "panels.json").write_text(text)
    subprocess.run(
        [promtool(), "check", "rules", CHART / "files/alerts.yaml", tmp_path / "panels.json"],
        check=True,
    )
    subprocess.run([program("actionlint"), CHART.parents[1] / ".github/workflows/test.yaml"], check=True)
