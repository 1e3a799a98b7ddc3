"""The Orphan controller."""
