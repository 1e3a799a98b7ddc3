"""Sandboxes and Checkpoints as JSON objects in the API server.

The SDK's classes, the plugin and the gateway's E2B API are all built on this, so an operation behaves the
same by each route. It is not part of the documented SDK, and may change with any release.
"""
