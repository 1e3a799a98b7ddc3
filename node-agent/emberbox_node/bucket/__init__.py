"""The bucket, as both the operator and the agents use it. `docs/reference/bucket.md` has its format."""
