"""The reconciler of SandboxVolume. Sandboxes take a volume and give it back in `sandbox/volumes.py`."""
