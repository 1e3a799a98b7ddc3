"""What E2B's SDKs speak, sdk_errors to our resources and to the agents' streams. It keeps no state."""
