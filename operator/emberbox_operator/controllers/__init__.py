"""One reconciler for each kind. Each works from the present state, and never from an event."""
