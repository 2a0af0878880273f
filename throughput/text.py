"""Which encoding a user's text file is in."""

from charset_normalizer import from_bytes


def encoding_of(content: bytes) -> str | None:
    """Return the codec for UTF-8, UTF-16 or cp1252 content, or None if it is none of them."""
    match = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    return match and match.encoding.replace("utf_8", "utf_8_sig")
