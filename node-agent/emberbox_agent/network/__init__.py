"""Each VM's network: its namespace, its egress rules, and its DNS server and proxy. Start at `uplink.py`."""
