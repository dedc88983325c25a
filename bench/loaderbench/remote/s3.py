"""S3 through s3fs, with a light path for GET.

s3fs spends more CPU time on a request than a small file takes to decode, so with it the client would be
measured, not the storage. A plain GET is therefore signed by botocore and sent over a kept connection.
Whatever that path does not understand, such as a redirect to another region, is left to s3fs.
"""

import http.client
import os
import threading
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

from loaderbench.errors import check_size

_CONNECT_SECONDS, _READ_SECONDS = 3, 10
_threads = threading.local()
_reading_settings = threading.Lock()
_left_to_s3fs: set[str] = set()  # buckets


class BadStatus(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


def file_system() -> Any:
    """With the libraries' own retries off, so that ours are the only ones and can be counted."""
    import s3fs

    settings = {
        "retries": {"total_max_attempts": 1},
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": _READ_SECONDS,
    }
    system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, config_kwargs=settings)
    system.retries = 1
    return system


def page(system: Any, path: str, recursive: bool, token: str) -> tuple[list[tuple[str, int]], str | None]:
    """Up to a thousand names with their sizes, and the token for the next page."""
    bucket, _, prefix = path.partition("/")
    prefix = prefix.rstrip("/") + "/" if prefix.strip("/") else ""
    options = ({"ContinuationToken": token} if token else {}) | ({} if recursive else {"Delimiter": "/"})
    answer = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
    entries = [(each["Key"], each["Size"]) for each in answer.get("Contents", ()) if not each["Key"].endswith("/")]
    entries += [(each["Prefix"], 0) for each in answer.get("CommonPrefixes", ())]
    following = answer["NextContinuationToken"] if answer.get("IsTruncated") else None
    return [(name[len(prefix) :], size) for name, size in entries], following


def _settings(system: Any) -> tuple[Any, Any, str] | None:
    """The credentials, endpoint and region from the standard AWS settings; None where they need s3fs."""
    import botocore.session

    session = botocore.session.Session()
    meta, credentials = system.s3.meta, session.get_credentials()
    endpoint = urlsplit(meta.endpoint_url)
    proxied = endpoint.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(endpoint.netloc)
    own_certificates = endpoint.scheme == "https" and session.get_config_variable("ca_bundle")
    if credentials is None or proxied or own_certificates or endpoint.path.strip("/"):
        return None
    return credentials, endpoint, "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name


def _connection(endpoint: Any) -> http.client.HTTPConnection:
    if getattr(_threads, "owner", None) != (os.getpid(), endpoint):
        kind = http.client.HTTPSConnection if endpoint.scheme == "https" else http.client.HTTPConnection
        _threads.owner, _threads.connection = (os.getpid(), endpoint), kind(endpoint.netloc, timeout=_READ_SECONDS)
    connection: http.client.HTTPConnection = _threads.connection
    return connection


def get(system: Any, path: str, span: tuple[int, int] | None, limit: int | None) -> bytes | None:
    """None leaves the request to s3fs."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest

    bucket = path.partition("/")[0]
    with _reading_settings:
        if not hasattr(system, "light_settings"):
            system.light_settings = _settings(system)
    if bucket in _left_to_s3fs or (settings := system.light_settings) is None:
        return None
    credentials, endpoint, region = settings
    target = "/" + quote(path, errors="surrogateescape")
    headers = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
    request = AWSRequest("GET", f"{endpoint.scheme}://{endpoint.netloc}{target}", headers)
    S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(request)
    connection = _connection(endpoint)
    try:
        connection.request("GET", target, headers=dict(request.headers.items()))
        response = connection.getresponse()
        if limit is not None:
            check_size(response.length or 0, limit)
        content = response.read()
    except BaseException:
        connection.close()  # the next request opens it again
        raise
    if response.status == (206 if span else 200):
        return content
    if response.status == 404:
        raise FileNotFoundError(path)
    if response.status >= 500 or response.status in (408, 429):
        raise BadStatus(response.status)
    if response.status in (301, 307) or b"Region" in content:  # the bucket is elsewhere, which will not change
        _left_to_s3fs.add(bucket)
    return None
