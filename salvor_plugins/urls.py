"""The check for a server's URL. It is apart from `validation` because it needs no pydantic."""

from urllib.parse import urlsplit


def is_http_url(text: str) -> bool:
    if not text.isprintable() or " " in text:
        return False
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
