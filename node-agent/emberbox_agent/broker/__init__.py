"""The broker: a jailed process for each namespace, which parses its guests' HTTP and adds their credentials.

It has no network. The node agent hands it each connection, with the terms for that one host, and dials for
it. Start at `exchange.py`.
"""
