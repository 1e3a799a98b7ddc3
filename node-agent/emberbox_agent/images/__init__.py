"""Pulls an OCI image and turns it into a read-only root filesystem. Start at `puller.py`."""
