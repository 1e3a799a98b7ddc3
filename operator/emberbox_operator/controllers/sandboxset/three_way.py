"""A three-way merge of JSON, which needs only digests of the earlier version.

Objects merge field by field. A list, like any other value, is taken whole.
"""

import hashlib
import json
from typing import Any

from emberbox_api.kube import Json


def digests(value: Any) -> Any:
    """The same objects, with a digest in place of each other value."""
    if isinstance(value, dict):
        return {name: digests(each) for name, each in value.items()}
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def merged(present: Json, before: Json, wanted: Json) -> Json:
    """Make in `present` the changes that lead from the digests `before` to `wanted`."""
    result = dict(present)
    for name in before | wanted:
        old, new, own = before.get(name), wanted.get(name), present.get(name)
        if name in wanted and old == digests(new):
            continue
        if isinstance(own, dict):
            result[name] = merged(own, _object(old), _object(new))
            if not result[name] and name not in wanted:
                del result[name]
        elif name not in wanted:
            result.pop(name, None)
        # An object that is missing comes back whole, unless it has only lost fields.
        elif not (isinstance(old, dict) and isinstance(new, dict)) or merged({}, old, new):
            result[name] = new
    return result


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
