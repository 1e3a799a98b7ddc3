"""How a checkpoint goes from one node to another. `docs/architecture.md` gives the design."""
