"""The steps of a sandbox's life. Each runs under the sandbox's lock, and ends by committing its record."""
