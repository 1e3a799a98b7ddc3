"""The Node controller."""
