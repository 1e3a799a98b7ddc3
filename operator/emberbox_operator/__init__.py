"""The operator. It chooses each object's node, sends that node the desired state, and writes the status."""
