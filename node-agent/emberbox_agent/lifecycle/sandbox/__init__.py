"""One sandbox: `plan` picks its next step, `reconcile` takes it, and `observe` reports on it."""
