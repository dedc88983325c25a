"""The parts of a URL, and which of them are secrets."""

import re

from loaderbench.errors import UsageError

_START = re.compile(r"([A-Za-z][\w+.-]*)://([^/]*)")
_HOST = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")
_BUCKETS = ("s3", "s3a", "gs", "gcs")  # buckets have no port and no query, and names may hold any character
_NO_USERS = (*_BUCKETS, "http", "https", "hf")  # in these schemes, what stands before an "@" is a key or a token
_SECRET = (
    "A URL must not hold credentials or a query, since results record it. "
    "Give them in the storage's own settings, which docs/clusters.md lists."
)


def _holds_credentials(start: re.Match[str]) -> bool:
    scheme, (user, at, host) = start[1].lower(), start[2].rpartition("@")
    if at and (scheme in _NO_USERS or re.search("(?i):|%3a", user)):
        return True
    # A password with a slash in it looks like a bad port, followed by a path with an "@".
    has_bad_port = ":" in host and (scheme in _BUCKETS or not _HOST.fullmatch(host))
    return has_bad_port and "@" in start.string[start.end() :]


def refuse_secrets(text: str, is_file: bool = False) -> None:
    """Raise UsageError if a URL in ``text`` has a password, a token or a query. A user or a container may stay.

    With ``is_file`` the text names one file, and in a bucket a question mark is then a part of that name.
    """
    for start in _START.finditer(text):
        has_query = "?" in text[start.start() :] and not (is_file and start[1].lower() in _BUCKETS)
        if has_query or _holds_credentials(start):
            raise UsageError(_SECRET)


def origin(url: str) -> tuple[str, str]:
    """A URL's scheme, and what follows up to the path: a bucket, or a host with its user and its port."""
    start = _START.match(url)
    assert start is not None
    if "?" in start[2] or _holds_credentials(start):
        raise UsageError(_SECRET)
    return start[1].lower(), start[2]
