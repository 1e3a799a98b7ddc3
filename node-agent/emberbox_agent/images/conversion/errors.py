"""Why an image cannot be converted."""

TOO_LARGE, TOO_MANY_FILES = "it is too large", "it has too many files"

_SHOWN = 200


class ConversionError(Exception):
    """Its message is one line, which a tenant may read."""


def refusal(path: bytes, why: str) -> ConversionError:
    return ConversionError(f"{path[:_SHOWN].decode(errors='replace')!r} {why}")
