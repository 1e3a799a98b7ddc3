"""Work on the node as a whole, beside the sandboxes' own tasks."""
