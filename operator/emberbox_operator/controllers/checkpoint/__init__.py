"""The Checkpoint controller."""
