"""What every controller is built on: the cache of the API server, the work queue, and writes."""
