"""Finding a credential in what a server said, so that it can be hidden before it is recorded."""

from urllib.parse import quote

from salvor_core import canonical_json


def spellings_of(secret: str) -> set[str]:
    """The secret as it is, and as JSON, a Python traceback or a URL would escape it."""
    in_url = quote(secret, safe="", errors="replace")
    return {secret, canonical_json(secret)[1:-1], repr(secret)[1:-1], in_url}
