"""The nftables rules for a VM's namespace and for the node. Each ruleset is applied as one transaction.

A sandbox's policy is in its own namespace, where no firewall tool on the node can flush it. The rules check
every packet in both directions, so a change also stops connections that are already open.
"""

from ipaddress import IPv4Network

from emberbox_agent.network.namespace import GUEST_ADDRESS, TAP, TAP_ADDRESS
from emberbox_agent.network.policy import Policy

UPLINK = "eth0"
NODE_PREFIX = "ebx"
"""Begins the name of the node's end of each veth pair."""
DNS_PORT = 53
HTTP_PORT, TLS_PORT = 80, 443
"""The ports that a domain in `allowOut` opens. The proxy listens on both."""
STAND_INS = IPv4Network("169.254.192.0/18")
"""The addresses that a guest gets for the hosts of its credentials. All TCP to them goes to the proxy."""
REFUSAL_SECONDS = 3600
BY_NODE, BY_POLICY, BY_LIMIT = "by_node", "by_policy", "by_limit"

_FLOW_LIMIT = 4096
_NEW_FLOWS = "250/second burst 1000 packets"
_TO_THE_AGENT = "100/second burst 400 packets"
_DESTINATION = "ip daddr . meta l4proto . th dport"
_REFUSE = """
    chain refuse {
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
    }"""


def for_sandbox(policy: Policy) -> str:
    def policy_rules(field: str, by_node: str, allowed: str, by_policy: str) -> str:
        steps = (policy.forbidden, by_node), (policy.allowed, allowed), (policy.denied, by_policy)
        return "\n".join(f"ip {field} {_set(ranges)} {verdict}" for ranges, verdict in steps if ranges)

    to_proxy = f"tcp dport {{ {HTTP_PORT}, {TLS_PORT} }} redirect" if policy.domains else "accept"
    return f"""
table inet emberbox
flush table inet emberbox
table inet emberbox {{
    {_REFUSE}
    {_counting_chain(BY_NODE)}
    {_counting_chain(BY_POLICY)}
    {_counting_chain(BY_LIMIT)}
    chain outward {{
        ct state invalid drop
        {policy_rules("daddr", f"goto {BY_NODE}", "return", f"goto {BY_POLICY}")}
    }}
    chain arriving {{
        type filter hook prerouting priority raw
        meta nfproto != ipv4 drop
        iifname "{TAP}" ip saddr != {GUEST_ADDRESS} drop
    }}
    chain to_proxy {{
        type nat hook prerouting priority dstnat
        iifname != "{TAP}" accept
        ip daddr {STAND_INS} meta l4proto tcp redirect to :{TLS_PORT}
        {policy_rules("daddr", "accept", "accept", to_proxy)}
    }}
    chain drop_query {{
        update @{BY_LIMIT} {{ {_DESTINATION} counter }}
        drop
    }}
    chain input {{
        type filter hook input priority filter; policy drop
        # One flow of UDP can carry any number of queries.
        iifname "{TAP}" udp dport {DNS_PORT} limit rate over {_TO_THE_AGENT} goto drop_query
        ct state established,related accept
        iifname != "{TAP}" drop
        ct state new limit rate over {_TO_THE_AGENT} goto {BY_LIMIT}
        ct status dnat accept
        ip daddr {TAP_ADDRESS} meta l4proto {{ tcp, udp }} th dport {DNS_PORT} accept
        ip daddr {TAP_ADDRESS} icmp type echo-request accept
        goto {BY_NODE}
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop
        iifname "{UPLINK}" goto inward
        jump outward
        # Reset a connection from before a restore: the other end has no such connection with this VM.
        ct state new tcp flags & (syn | ack) != syn goto refuse
        ct state new limit rate over {_NEW_FLOWS} goto {BY_LIMIT}
        ct state new ct count over {_FLOW_LIMIT} goto {BY_LIMIT}
        accept
    }}
    chain output {{
        type filter hook output priority raw
        # The VMM runs in this namespace too, and must send nothing.
        meta skuid != 0 drop
        # The stray SYN of flows.py. Conntrack would change its port.
        oifname "{TAP}" tcp flags == syn notrack
    }}
    chain leaving {{
        type nat hook postrouting priority srcnat
        oifname "{UPLINK}" masquerade
    }}
    chain inward {{
        ct state related meta l4proto icmp accept
        ct state != established drop
        {policy_rules("saddr", "goto refuse", "accept", "goto refuse")}
        accept
    }}
}}
"""


def for_node(table: str, forbidden: list[IPv4Network]) -> str:
    """The node's rules. They also cover the proxy's connections, which start in the sandbox's namespace."""
    ours = f'"{NODE_PREFIX}*"'
    return f"""
table inet {table}
flush table inet {table}
table inet {table} {{
    {_REFUSE}
    chain outward {{
        meta nfproto != ipv4 drop
        ct state invalid drop
        oifname {ours} goto refuse
        # Whatever the node would redirect is a Service, or a port of the node.
        ct status dnat goto refuse
        ip daddr {_set(forbidden)} goto refuse
        tcp flags & syn == syn tcp option maxseg size set rt mtu
    }}
    chain input {{
        type filter hook input priority filter - 10
        iifname {ours} goto refuse
    }}
    chain forward {{
        type filter hook forward priority filter - 10
        iifname {ours} goto outward
        oifname {ours} ct state established,related accept
        oifname {ours} drop
    }}
    chain leaving {{
        type nat hook postrouting priority srcnat - 10
        iifname {ours} masquerade
    }}
}}
"""


def _counting_chain(name: str) -> str:
    """A chain that refuses a packet, and counts it in a set of the same name. A full set still refuses."""
    return f"""
    set {name} {{
        type ipv4_addr . inet_proto . inet_service
        flags dynamic, timeout; timeout {REFUSAL_SECONDS}s; size 256
    }}
    chain {name} {{
        meta l4proto {{ tcp, udp }} update @{name} {{ {_DESTINATION} counter }}
        meta l4proto != {{ tcp, udp }} update @{name} {{ {_DESTINATION} & 0 counter }}
        goto refuse
    }}"""


def _set(ranges: list[IPv4Network]) -> str:
    return f"{{ {', '.join(map(str, ranges))} }}"
