"""How a checkpoint goes to another node, and to the bucket and back. See `docs/architecture.md`."""
