"""The Sandbox controller."""
