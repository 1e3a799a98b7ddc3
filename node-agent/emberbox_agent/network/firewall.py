"""The node's own firewall: a table of ours, and a way through the tables of others.

A drop in any table is final. So ours decides, and another's forward chain need only let our interfaces pass.
"""

import json
import logging
from collections.abc import Iterator
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from emberbox_agent.network import namespace, rulesets
from emberbox_agent.network.rulesets import NODE_PREFIX
from emberbox_agent.programs import ProgramError, run_here

log = logging.getLogger(__name__)

Json = dict[str, Any]

_LEGACY_TABLES = Path("/proc/thread-self/net/ip_tables_names")


def install(owner: str, forbidden: list[IPv4Network]) -> None:
    """Safe to repeat. `owner` names the table, and marks each rule that is elsewhere."""
    run_here("nft", "--file", "-", input=rulesets.of_node(_table(owner), forbidden))
    if Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "0":
        log.warning("turning on net.ipv4.ip_forward, which sandboxes need")
        namespace.configure("ipv4/ip_forward", 1)
    for chain, drops in _forward_chains():
        try:
            if drops and not _rules_of(owner, chain):
                _apply([{"insert": {"rule": _passage(owner, chain, key)}} for key in ("iifname", "oifname")])
        except ProgramError as error:
            log.warning("table %s may keep sandboxes from the network: %s", chain["table"], error)
    for rule in _legacy_passages(owner):
        if not _has_legacy(rule):
            _legacy("--insert", rule)


def remove(owner: str) -> None:
    """While sandboxes run, that would leave them with only their own namespaces' rules."""
    for chain, _ in _forward_chains():
        _apply([{"delete": {"rule": chain | {"handle": handle}}} for handle in _rules_of(owner, chain)])
    for rule in filter(_has_legacy, _legacy_passages(owner)):
        _legacy("--delete", rule)
    table = {"table": {"family": "inet", "name": _table(owner)}}
    _apply([{"add": table}, {"delete": table}])


def _table(owner: str) -> str:
    return owner if owner.startswith("emberbox") else f"emberbox-{owner}"


def _forward_chains() -> Iterator[tuple[Json, bool]]:
    """And whether each is in the way. That of iptables always is: it may end in a rule that rejects."""
    for chain in listed("chain", {"chains": {}}):
        if chain.get("hook") == "forward" and chain["family"] in ("ip", "inet"):
            drops = chain.get("policy") == "drop" or (chain["table"], chain["name"]) == ("filter", "FORWARD")
            yield {"family": chain["family"], "table": chain["table"], "chain": chain["name"]}, drops


def _rules_of(owner: str, chain: Json) -> list[int]:
    named = {"family": chain["family"], "table": chain["table"], "name": chain["chain"]}
    rules = listed("rule", {"chain": named})
    return [rule["handle"] for rule in rules if rule.get("comment") == _table(owner)]


def _passage(owner: str, chain: Json, key: str) -> Json:
    """In a form that iptables can still list."""
    match = {"match": {"op": "==", "left": {"meta": {"key": key}}, "right": f"{NODE_PREFIX}*"}}
    return chain | {"comment": _table(owner), "expr": [match, {"counter": None}, {"accept": None}]}


def listed(kind: str, what: Json) -> list[Json]:
    answer = json.loads(_apply([{"list": what}]) or "{}")
    return [each[kind] for each in answer.get("nftables", ()) if kind in each]


def _apply(commands: list[Json]) -> str:
    """As JSON, since others chose the names of their tables."""
    return run_here("nft", "--json", "--file", "-", input=json.dumps({"nftables": commands}))


def _legacy_passages(owner: str) -> list[list[str]]:
    if not _LEGACY_TABLES.exists() or "filter" not in _LEGACY_TABLES.read_text().split():
        return []
    rest = ["--match", "comment", "--comment", _table(owner), "--jump", "ACCEPT"]
    return [[side, f"{NODE_PREFIX}+", *rest] for side in ("--in-interface", "--out-interface")]


def _has_legacy(rule: list[str]) -> bool:
    try:
        _legacy("--check", rule)
    except ProgramError:
        return False
    return True


def _legacy(verb: str, rule: list[str]) -> None:
    run_here("iptables-legacy", "--wait", "10", verb, "FORWARD", *rule)
