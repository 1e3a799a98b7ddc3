"""The program that turns an image's layers into one EROFS filesystem. No path in a layer reaches the node.

The same layers always give the same bytes, so one node can replace another's conversion. If a release changes
the output, its nodes cannot replace what earlier ones have converted.
"""
