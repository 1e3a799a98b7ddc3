"""What a template's steps need on a node: their meaning, their cache, their contexts and their log."""
