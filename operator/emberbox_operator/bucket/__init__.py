"""The operator's part of the bucket: its keys, its heads, and its collector."""
