"""Whether a start or a capture fits on this node."""
