"""The ways in which a server may echo a credential, all of which must be hidden."""

from urllib.parse import quote

from salvor_core import canonical_json


def spellings_of(secret: str) -> set[str]:
    """As it is, and as JSON, a Python traceback or a URL would escape it."""
    in_url = quote(secret, safe="", errors="replace")
    return {secret, canonical_json(secret)[1:-1], repr(secret)[1:-1], in_url}
