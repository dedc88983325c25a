"""S3 through s3fs, with a light path for GET.

s3fs spends several times as much CPU time on a request as a small file takes to decode, so with it the client
would be measured, not the storage. obstore is lighter, but hangs in a forked worker once its parent has used it.
A plain GET is therefore signed by botocore and sent by urllib3. Whatever that path does not understand, such as
a redirect to another region, is left to s3fs.
"""

import threading
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

from loaderbench.errors import check_size

_CONNECT_SECONDS, _READ_SECONDS = 3, 10
_KEPT_CONNECTIONS = 64  # more than the requests that a worker has in flight


class BadStatus(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


def file_system(inherited: Any = None) -> Any:
    """With the libraries' own retries off, so that ours are the only ones and can be counted.

    ``inherited`` is the parent process's, of which only the endpoint and the region are taken over.
    """
    import s3fs

    settings = {
        "retries": {"total_max_attempts": 1},
        "connect_timeout": _CONNECT_SECONDS,
        "read_timeout": _READ_SECONDS,
    }
    system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, config_kwargs=settings)
    system.retries, system.getter = 1, Getter(inherited and inherited.getter.place)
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


def names_after(system: Any, path: str, after: str, count: int) -> list[str]:
    """The next few names below ``path`` that sort after the one given."""
    bucket, _, prefix = f"{path}/".partition("/")
    answer = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, StartAfter=prefix + after, MaxKeys=count)
    return [each["Key"] for each in answer.get("Contents", ())]


class Getter:
    """The light path of one file system."""

    def __init__(self, place: tuple[str, str | None] | None) -> None:
        self.place = place  # the endpoint and the region; working them out costs a worker 0.3 s
        self._lock, self._ready = threading.Lock(), False
        self._pool: Any = None  # None where the settings need s3fs
        self._elsewhere: set[str] = set()  # buckets in another region

    def prepare(self, system: Any) -> None:
        """Read the standard AWS settings, once."""
        with self._lock:
            if not self._ready:
                self.place = self.place or (system.s3.meta.endpoint_url, system.s3.meta.region_name)
                self._pool, self._ready = self._connect(*self.place), True

    def _connect(self, url: str, region: str | None) -> Any:
        import botocore.session
        import urllib3

        session, endpoint = botocore.session.Session(), urlsplit(url)
        self._credentials, self._origin = session.get_credentials(), f"{endpoint.scheme}://{endpoint.netloc}"
        self._region = "us-east-1" if region in (None, "aws-global") else region
        proxied = endpoint.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(endpoint.netloc)
        own_certificates = endpoint.scheme == "https" and session.get_config_variable("ca_bundle")
        if self._credentials is None or proxied or own_certificates or endpoint.path.strip("/"):
            return None
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=_READ_SECONDS)
        return urllib3.connection_from_url(self._origin, maxsize=_KEPT_CONNECTIONS, timeout=timeout, retries=False)

    def get(self, path: str, span: tuple[int, int] | None, limit: int | None) -> bytes | None:
        """None leaves the request to s3fs."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        if self._pool is None or (bucket := path.partition("/")[0]) in self._elsewhere:
            return None
        target = "/" + quote(path, errors="surrogateescape")
        request = AWSRequest("GET", self._origin + target, {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})
        S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", self._region).add_auth(request)
        response = self._pool.urlopen(
            "GET", target, headers=dict(request.headers.items()), preload_content=False, decode_content=False
        )
        try:
            if limit is not None:
                check_size(response.length_remaining or 0, limit)
            content: bytes = response.read()
        except BaseException:
            response.close()  # its connection has unread bytes
            raise
        finally:
            response.release_conn()
        if response.status == (206 if span else 200):
            return content
        if response.status == 404:
            raise FileNotFoundError(path)
        if response.status >= 500 or response.status in (408, 429):
            raise BadStatus(response.status)
        if response.status in (301, 307) or b"Region" in content:
            self._elsewhere.add(bucket)
        return None
