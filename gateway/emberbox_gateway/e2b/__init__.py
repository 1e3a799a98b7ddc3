"""What E2B's SDKs speak, translated to our resources and to the agents' streams. It keeps no state."""
