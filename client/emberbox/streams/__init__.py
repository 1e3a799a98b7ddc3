"""Commands, transfers and forwarded connections, each as a WebSocket to a process in the guest.

The SDK dials the API server, and the gateway dials a node agent. It is not part of the documented SDK, and
may change with any release.
"""
