"""Large images between nodes: converted once, read on demand, and filled in behind."""
