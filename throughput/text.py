"""Which encoding a user's text file is in."""

from math import inf

from charset_normalizer import from_bytes


def encoding_of(content: bytes) -> str | None:
    """Return the codec for UTF-8, UTF-16 or cp1252 content, or None if it is none of them."""
    # Tables don't read like prose, so how natural a decoding looks is no guide to it.
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=inf)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    return match.encoding.replace("utf_8", "utf_8_sig") if match else None
