"""The SandboxSet controller."""
