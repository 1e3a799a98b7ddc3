"""Everything that the agent keeps on disk. Plain functions here block, so callers run them in threads."""
