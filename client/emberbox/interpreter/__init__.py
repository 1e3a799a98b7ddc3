"""`run_code`: a Jupyter kernel in the guest, behind a small HTTP server that E2B's SDKs also speak to."""
