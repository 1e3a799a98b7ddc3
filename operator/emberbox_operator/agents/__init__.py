"""The connections to the node agents, and what each has reported."""
