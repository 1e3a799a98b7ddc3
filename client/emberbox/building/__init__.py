"""From a Dockerfile and its directory to a template and its contexts. None of it talks to a cluster."""
