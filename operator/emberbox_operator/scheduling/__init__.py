"""Where a sandbox may start, and whether its namespace has room for it."""
