"""The metrics that the chart's dashboard and alerts ask for, and those that a component has."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

CHART = Path(__file__).parents[2] / "charts/emberbox"


def expressions():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    groups = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    return [each["expr"] for owner in (*panels, *groups) for each in owner.get("targets") or owner["rules"]]


def wanted():
    return set(re.findall(r"emberbox_\w+", " ".join(expressions())))


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
