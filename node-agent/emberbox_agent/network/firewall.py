"""The node's firewall: our own table, and accept rules in the forward chains of other programs.

A drop in any table is final. So our table decides, and the others only have to let our interfaces through.
"""

import json
import logging
from collections.abc import Iterator
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from emberbox_agent.network import namespace, rulesets
from emberbox_agent.network.rulesets import NODE_PREFIX
from emberbox_agent.programs import ProgramError, run_blocking

log = logging.getLogger(__name__)

Json = dict[str, Any]

_LEGACY_TABLES = Path("/proc/thread-self/net/ip_tables_names")


def install(owner: str, forbidden: list[IPv4Network]) -> None:
    """Install the rules. Safe to repeat. `owner` names our table, and marks our rules in other tables."""
    run_blocking("nft", "--file", "-", input=rulesets.for_node(_table(owner), forbidden))
    if Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "0":
        log.warning("turning on net.ipv4.ip_forward, which sandboxes need")
        namespace.set_sysctl("ipv4/ip_forward", 1)
    for chain, drops in _forward_chains():
        try:
            if drops and not _our_handles(owner, chain):
                _apply([{"insert": {"rule": _accept(owner, chain, key)}} for key in ("iifname", "oifname")])
        except ProgramError as error:
            log.warning("nftables table %s may block the sandboxes' traffic: %s", chain["table"], error)
    for rule in _legacy_rules(owner):
        if not _has_legacy(rule):
            _iptables_legacy("--insert", rule)


def remove(owner: str) -> None:
    """Remove the rules. Any sandbox that still runs keeps only the rules in its own namespace."""
    for chain, _ in _forward_chains():
        _apply([{"delete": {"rule": chain | {"handle": handle}}} for handle in _our_handles(owner, chain)])
    for rule in filter(_has_legacy, _legacy_rules(owner)):
        _iptables_legacy("--delete", rule)
    table = {"table": {"family": "inet", "name": _table(owner)}}
    _apply([{"add": table}, {"delete": table}])


def _table(owner: str) -> str:
    return owner if owner.startswith("emberbox") else f"emberbox-{owner}"


def _forward_chains() -> Iterator[tuple[Json, bool]]:
    """Yield each forward chain, and whether it may drop. iptables' always may: it can end in a reject."""
    for chain in list_objects("chain", {"chains": {}}):
        if chain.get("hook") == "forward" and chain["family"] in ("ip", "inet"):
            drops = chain.get("policy") == "drop" or (chain["table"], chain["name"]) == ("filter", "FORWARD")
            yield {"family": chain["family"], "table": chain["table"], "chain": chain["name"]}, drops


def _our_handles(owner: str, chain: Json) -> list[int]:
    named = {"family": chain["family"], "table": chain["table"], "name": chain["chain"]}
    rules = list_objects("rule", {"chain": named})
    return [rule["handle"] for rule in rules if rule.get("comment") == _table(owner)]


def _accept(owner: str, chain: Json, key: str) -> Json:
    """An accept rule for our interfaces, in a form that iptables can still list."""
    match = {"match": {"op": "==", "left": {"meta": {"key": key}}, "right": f"{NODE_PREFIX}*"}}
    return chain | {"comment": _table(owner), "expr": [match, {"counter": None}, {"accept": None}]}


def list_objects(kind: str, what: Json) -> list[Json]:
    output = json.loads(_apply([{"list": what}]) or "{}")
    return [each[kind] for each in output.get("nftables", ()) if kind in each]


def _apply(commands: list[Json]) -> str:
    """Run nft commands as JSON, since other programs' table names can contain anything."""
    return run_blocking("nft", "--json", "--file", "-", input=json.dumps({"nftables": commands}))


def _legacy_rules(owner: str) -> list[list[str]]:
    if not _LEGACY_TABLES.exists() or "filter" not in _LEGACY_TABLES.read_text().split():
        return []
    rest = ["--match", "comment", "--comment", _table(owner), "--jump", "ACCEPT"]
    return [[side, f"{NODE_PREFIX}+", *rest] for side in ("--in-interface", "--out-interface")]


def _has_legacy(rule: list[str]) -> bool:
    try:
        _iptables_legacy("--check", rule)
    except ProgramError:
        return False
    return True


def _iptables_legacy(verb: str, rule: list[str]) -> None:
    run_blocking("iptables-legacy", "--wait", "10", verb, "FORWARD", *rule)
