"""`make bench`. `docs/reference/performance.md` has the method and the results."""
