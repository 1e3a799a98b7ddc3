"""Talks to the init inside a VM. The guest is hostile, so all that it sends is bounded in size and time."""
