"""What is promised of object storage, for each scheme other than s3://, against a server of its protocol."""

import gzip
import io
import json
import os
import subprocess
import tarfile
import threading

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import infer_storage_options

import file_servers
import shipped
from file_servers import SECRET
from helpers import BOTH, QUICK, assert_equal, audio, corpus, noise, write
from loaderbench import DataError, DirectLoader, GenericDataset
from loaderbench.cli import main
from loaderbench.errors import Refused, StorageError, UsageError
from loaderbench.io import files, remote
from loaderbench.io.ranged import RangedFile
from loaderbench.observer import observing

OVER_HTTP = ["http", "hf", "webhdfs", "gs", "abfss"]
SCHEMES = [*OVER_HTTP, "ftp", "sftp"]
CONTENT = os.urandom(300_000)


def schemes(*names):
    return pytest.mark.parametrize("served", names, indirect=True)


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch):
    monkeypatch.setattr(remote, "_clients", {})
    monkeypatch.setattr(remote, "_LONGEST_PAUSE", 0.002)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def served(request, tmp_path, monkeypatch):
    write(tmp_path / "served", {"d/a.bin": CONTENT, "d/empty": b"", "d/below/b.bin": b"b"})
    with file_servers.serving(request.param, tmp_path / "served", monkeypatch) as server:
        yield server


def tar_of(members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def segments(served):
    rows = [{"audio_filepath": f"{n}.wav", "offset": 0.5, "duration": 1.0, "text": "x"} for n in range(3)]
    sounds = {f"{n}.wav": audio(noise(32000, seed=n)) for n in range(3)}
    write(served.folder / "m", {"m.json": "\n".join(map(json.dumps, rows)).encode(), **sounds})
    return f"{served.url}/m/m.json"


@schemes(*SCHEMES)
def test_reads_are_exact(served):
    url = f"{served.url}/d/a.bin"
    spans = [(0, 10), (1000, 3000), (299_990, 300_000), (299_990, 400_000), (300_000, 300_010)]
    with observing() as tally:
        assert [remote.read(url, span) for span in spans] == [CONTENT[start:end] for start, end in spans]
    assert served.sent == 2030 or url.startswith("ftp")  # which cannot ask for the end of a range
    assert len(tally.request_seconds) == len(spans) + 5 * url.startswith("hf") and not tally.retries
    assert remote.read(url) == remote.read(url, limit=len(CONTENT)) == CONTENT
    assert remote.read(f"{served.url}/d/empty", limit=10) == b""


@schemes("http", "hf", "gs", "abfss")
def test_the_requests_and_bytes_counted_are_those_that_the_server_saw(served):
    with observing() as tally:
        assert files.read_sample(f"{served.url}/d/a.bin", 2**20) == CONTENT
        tally.bytes_read, served.sent = 0, 0  # a whole file's bytes are counted by its reader
        with RangedFile(f"{served.url}/d/a.bin", {}) as file:
            file.seek(1000)
            assert file.read(100_000) == CONTENT[1000:101_000]
    assert tally.bytes_read == served.sent == 100_000
    # gcsfs asks whether a file is also a folder, and looks the file up again if that answer comes first.
    also_listed = 2 * served.url.startswith("gs")
    assert len(tally.request_seconds) <= len(served.requests) <= len(tally.request_seconds) + also_listed


@schemes(*SCHEMES)
def test_a_file_over_the_limit_is_refused_and_the_next_is_read(served):
    with pytest.raises(Refused, match="over the limit of 100 "):
        remote.read(f"{served.url}/d/a.bin", limit=100)
    assert served.sent <= 101 or served.url.startswith(("http", "hf"))  # where the body is sent, but left unread
    assert remote.read(f"{served.url}/d/below/b.bin", limit=100) == b"b"


@schemes(*SCHEMES)
def test_listings_and_stamps_show_what_is_there_now(served):
    def listed(folder, recursive):
        return sorted(name for page in remote.listing(f"{served.url}/{folder}", recursive) for name, _ in page)

    assert listed("d", False) == ["a.bin", "below/", "empty"] and listed("none", True) == []
    assert not files.exists(f"{served.url}/d/new")
    write(served.folder, {"d/new": b"new"})
    assert files.sizes_of(f"{served.url}/d", ["new", "empty", "none"]) == {"new": 3, "empty": 0}
    assert listed("d", True) == ["a.bin", "below/b.bin", "empty", "new"]
    assert [stamp.size for stamp in files.stamps([f"{served.url}/d/a.bin"] * 20)] == [len(CONTENT)] * 20


@schemes(*SCHEMES)
def test_folders_and_a_store_equal_the_local_copy_also_in_forked_workers(served):
    local = corpus(served.folder / "c", 6, max_seconds=0.06)
    for folder, suffix in (("wavs", "wav"), ("speech_tokens", "npy")):
        (local / folder / "s 1").mkdir()
        (local / folder / f"0000000.{suffix}").rename(local / folder / f"s 1/é+#&5%.{suffix}")
    assert main(["convert", str(local), *BOTH, "--backend", "webdataset", "--to", str(served.folder / "store")]) == 0
    expected, folders = GenericDataset(local, BOTH[1:]), GenericDataset(f"{served.url}/c", BOTH[1:])
    assert_equal(list(folders), list(expected))
    assert_equal(list(GenericDataset(f"{served.url}/store")), list(expected))
    with DirectLoader(folders, 2, num_workers=2, multiprocessing_context="fork") as loader:
        assert_equal(list(loader), list(DirectLoader(expected, 2)))
    assert_equal(folders[1], expected[1])


@schemes(*SCHEMES)
def test_only_a_missing_file_is_skipped(served):
    dataset = GenericDataset(segments(served), on_error="skip")
    (served.folder / "m/1.wav").unlink()
    with pytest.warns(UserWarning, match="1.wav"):
        assert [bool(dataset[n]) for n in range(3)] == [True, False, True]


@schemes(*SCHEMES)
@pytest.mark.parametrize(
    ("fault", "message"), [(500, "in 8 attempts"), ("drop", "in 8 attempts"), (401, "denied"), (403, "denied")]
)
def test_a_failing_server_never_looks_like_a_missing_file(served, fault, message):
    root = segments(served)
    dataset = GenericDataset(root, on_error="skip")
    served.fault = lambda path: fault
    for ask in (
        lambda: dataset[0],
        lambda: GenericDataset(root, on_error="skip"),
        lambda: files.exists(root),
        lambda: files.read_sample(root, 2**20),
        lambda: list(remote.listing(f"{served.url}/d")),
        lambda: list(remote.listing(f"{served.url}/d", recursive=True)),
    ):
        with pytest.raises(StorageError, match=message) as raised:
            ask()
        assert "AWS" not in str(raised.value) and SECRET not in str(raised.value) and not raised.value.__context__
    served.fail()
    assert_equal(dataset[0], GenericDataset(served.folder / "m/m.json")[0])


@schemes("http", "webhdfs", "ftp", "sftp")
def test_a_failure_in_one_subfolder_fails_the_listing(served):
    served.fault = lambda path: 500 if "below" in path else None
    with pytest.raises(StorageError, match="d/below"):
        list(remote.listing(f"{served.url}/d", recursive=True))


@schemes("http")
@pytest.mark.parametrize("layout", ["emilia", "hugging_face_parquet", "kaldi", "common_voice"])
def test_an_outage_at_any_request_fails_indexing(served, layout, monkeypatch):
    monkeypatch.setattr(remote, "_ATTEMPTS", 1)
    content, name = shipped.LAYOUTS[layout]()
    write(served.folder / "c", content)
    root = f"{served.url}/c/{name}".removesuffix("/.")
    dataset, requests = GenericDataset(root), len(served.requests)
    shipped.assert_holds_the_clips(dataset)
    for answered in range(requests):
        served.fail(*[None] * answered, 500)
        with pytest.raises(StorageError, match="HTTP 500"):
            GenericDataset(root, on_error="skip")


@schemes(*SCHEMES)
def test_retries_are_counted(served):
    served.fail(500, 500, 500)
    with observing() as tally:
        assert remote.read(f"{served.url}/d/a.bin", (5, 50)) == CONTENT[5:50]
    assert (tally.retries, len(tally.request_seconds)) == (3, 4 + served.url.startswith("hf"))


@schemes(*OVER_HTTP)
def test_an_answer_that_is_cut_short_or_an_error_page_is_never_content(served, monkeypatch):
    monkeypatch.setattr(remote, "_ATTEMPTS", 1)
    for fault in ("cut", 500):
        served.fault = lambda path, fault=fault: None if "op=" in path and "datanode" not in path else fault
        with pytest.raises(StorageError, match="No answer"):
            remote.read(f"{served.url}/d/a.bin", span=(0, 13))


@schemes(*OVER_HTTP, "ftp")
def test_throttling_is_waited_out_and_named_when_it_lasts(served, monkeypatch):
    monkeypatch.delenv(remote.PATIENCE, raising=False)
    url = f"{served.url}/d/a.bin"
    served.fail(*[429, 503] * 6)
    with observing() as tally:
        assert remote.read(url, (5, 50)) == CONTENT[5:50] and tally.retries == 12
    monkeypatch.setenv(remote.PATIENCE, "0.05")
    served.fault = lambda path: 429
    for ask in (remote.read, files.exists, lambda _: list(remote.listing(f"{served.url}/d"))):
        with pytest.raises(StorageError, match="is throttling"):
            ask(url)


@schemes(*SCHEMES)
def test_a_server_that_hangs_is_given_up(served, monkeypatch):
    for module in ("web", "services", "sessions"):
        monkeypatch.setattr(f"loaderbench.io.{module}.READ_SECONDS", 0.2)
    monkeypatch.setattr(remote, "_ATTEMPTS", 2)
    served.fault = lambda path: "hang"
    for ask in (remote.read, files.exists, lambda _: list(remote.listing(f"{served.url}/d"))):
        with pytest.raises(StorageError, match="No answer"):
            ask(f"{served.url}/d/a.bin")


@schemes("http", "hf", "gs")
def test_a_server_that_ignores_range_gives_the_right_bytes_and_a_warning(served):
    served.ranges = "ignored"
    with pytest.warns(UserWarning, match="ignores Range"), observing() as tally:
        assert remote.read(f"{served.url}/d/a.bin", (1000, 1010)) == CONTENT[1000:1010]
    assert tally.bytes_read == (len(CONTENT) - 10 if served.url.startswith("gs") else 1000)


@schemes("http")
def test_a_short_range_is_completed_and_a_wrong_one_is_an_error(served):
    served.ranges = "capped"
    assert remote.read(f"{served.url}/d/a.bin", span=(10, 4500)) == CONTENT[10:4500]
    served.ranges = "shifted"
    with pytest.raises(StorageError, match="WrongAnswer"):
        remote.read(f"{served.url}/d/a.bin", span=(10, 20))


@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_a_server_that_compresses_and_allows_no_head(tmp_path):
    class Packing(file_servers.Plain):
        def answer(self, path, query):
            self.reply(405 if self.command == "HEAD" else 200, packed, {"Content-Encoding": "gzip"})

    packed = gzip.compress(CONTENT + bytes(2**20))
    with file_servers.http(file_servers.Served(tmp_path), Packing) as url:
        assert remote.read(f"{url}/a") == CONTENT + bytes(2**20) and remote.read(f"{url}/a.gz") == packed
        assert remote.read(f"{url}/a", span=(7, 70)) == CONTENT[7:70]
        assert files.stamps([f"{url}/a"])[0].size == len(CONTENT) + 2**20
        with pytest.raises(Refused):
            remote.read(f"{url}/a", limit=len(packed))


@schemes("http")
def test_http_names_keep_their_escapes_and_the_server_is_never_written_to(served):
    write(served.folder, {"a b/c%20d?.txt": b"x"})
    (name,) = files.sizes_in(f"{served.url}/a%20b")
    assert remote.read(f"{served.url}/a%20b/{name}") == remote.read(f"{served.url}/a b/{name}") == b"x"
    with pytest.raises(UsageError, match="can only be read"):
        remote.create(f"{served.url}/new", b"x")


def test_https_trusts_a_certificate_of_ones_own_only_when_it_is_named(tmp_path, monkeypatch):
    certificate = str(tmp_path / "own.pem")
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    making += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", certificate, "-out", certificate]
    subprocess.run(making, check=True, capture_output=True)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with file_servers.http(file_servers.Served(write(tmp_path, {"a": b"x"})), certificate=certificate) as url:
        with pytest.raises(StorageError, match="REQUESTS_CA_BUNDLE"):
            remote.read(f"{url}/a")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
        remote._clients.clear()
        assert remote.read(f"{url}/a") == b"x"


@schemes("http")
def test_http_goes_through_the_proxy(served, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    with file_servers.http(proxy := file_servers.Served(served.folder)) as address:
        monkeypatch.setenv("http_proxy", address)
        assert remote.read(f"{served.url}/d/a.bin") == CONTENT
    assert [path for _, path, _ in proxy.requests] == [f"{served.url}/d/a.bin"] and not served.requests


@schemes("hf")
def test_a_sample_on_the_hub_costs_its_own_bytes_and_the_token_goes_only_to_the_hub(served):
    sounds = {f"{n:03}.wav": audio(noise(16000, seed=n)) for n in range(60)}
    write(served.folder, {"s-0.tar": tar_of(sounds)})
    dataset, local = GenericDataset(f"{served.url}@refs/pr/1/s-*.tar"), GenericDataset(served.folder / "s-0.tar")
    served.sent = 0
    assert_equal([dataset[n] for n in range(20)], [local[n] for n in range(20)])
    assert served.sent == 20 * len(sounds["000.wav"])
    tokens = {("signature" in path, headers["Authorization"]) for _, path, headers in served.requests}
    assert tokens == {(False, f"Bearer {SECRET}"), (True, None)}


@schemes("hf")
def test_a_repository_that_is_gone_is_no_missing_file(served):
    with pytest.raises(StorageError, match="no such repository"):
        files.exists("hf://datasets/org/other/a.wav")
    write(served.folder, {"m.csv": b"path\n/elsewhere/a.wav\n", "a.wav": audio(noise(100))})
    with pytest.raises(DataError, match="--rebase /elsewhere=hf://datasets/org/name"):
        GenericDataset(f"{served.url}/m.csv")


@schemes("ftp")
@pytest.mark.parametrize("backend", ["webdataset", "pt"])
def test_a_conversion_can_be_written_over_ftp(served, data, backend):
    assert main(["convert", str(data), *BOTH, "--backend", backend, "--to", f"{served.url}/new", "--verify"]) == 0
    assert_equal(list(GenericDataset(served.folder / "new")), list(GenericDataset(data, BOTH[1:])))


@schemes("ftp", "sftp")
def test_a_wrong_user_is_denied(served):
    assert remote.read(f"{served.url}/d/below/b.bin") == b"b"
    with pytest.raises(StorageError, match="is denied"):
        remote.read(f"{served.url}/d/below/b.bin".replace("me@", "you@"))


class Cluster(fsspec.AbstractFileSystem):
    """A scheme that we know nothing of. Each file holds the settings of the file system that opened it."""

    protocol, fetched = "cluster", None

    def __init__(self, host, port=None, username=None, **_):
        super().__init__()
        self.content = f"{username} {host} {port} ".encode() * 1000

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(path):
        return infer_storage_options(path)

    def info(self, path, **_):
        if path == "/hidden-outage":
            raise FileNotFoundError from ConnectionRefusedError()
        if path == "/hangs":
            threading.Event().wait(20)
        return {"name": path, "size": len(self.content), "type": "file"}

    def _open(self, path, **_):
        class File(AbstractBufferedFile):
            def _fetch_range(self, start, end):
                Cluster.fetched = start, end
                return self.fs.content[start:end]

        return File(self, path)


class Arrow(ArrowFSWrapper):
    """As hdfs:// is."""

    def __init__(self, **_):
        super().__init__(pyarrow.fs.LocalFileSystem())


fsspec.register_implementation("cluster", Cluster, clobber=True)
fsspec.register_implementation("arrow", Arrow, clobber=True)


def test_each_host_port_and_user_has_its_own_client_which_reads_nothing_ahead():
    for server, expected in (("a", b"None a None"), ("b:80", b"None b 80"), ("me@b:80", b"me b 80")):
        assert remote.read(f"cluster://{server}/x", span=(0, len(expected))) == expected
        assert Cluster.fetched == (0, len(expected))


def test_an_unknown_file_system_cannot_hide_an_outage_or_hang(monkeypatch):
    monkeypatch.setattr("loaderbench.io.client._CALL_SECONDS", 0.02)
    for name in ("hidden-outage", "hangs"):
        for ask in (remote.read, files.exists):
            with pytest.raises(StorageError, match="No answer"):
                ask(f"cluster://a/{name}")


@pytest.mark.parametrize("scheme", ["file://", "arrow://host", "memory://"])
def test_file_systems_without_a_server(scheme, tmp_path):
    write(tmp_path, {"a?.bin": CONTENT})
    url = f"{scheme}{tmp_path}/a?.bin"
    if scheme == "memory://":
        remote.create(url, CONTENT)
    assert remote.read(url) == CONTENT and remote.read(url, span=(0, 9)) == CONTENT[:9]
    assert files.sizes_in(f"{scheme}{tmp_path}") == {"a?.bin": len(CONTENT)}
    assert not files.exists(f"{url}/metadata.json")
    with pytest.raises(Refused):
        remote.read(url, limit=100)


@pytest.mark.parametrize(
    ("url", "mount"),
    [
        ("abfss://container@account.dfs.core.windows.net/data", "abfss://container@account.dfs.core.windows.net"),
        ("sftp://me@host:22/a:b@c", "sftp://me@host:22"),
        ("http://[::1]:80/a@2x", "http://[::1]:80"),
        ("hf://datasets/org/name@v1/a", "hf://datasets"),
    ],
)
def test_a_user_or_a_container_is_no_credential(url, mount):
    assert remote.absolute(f"{url}/") == url and files.mount_of([url]) == (url.partition(":")[0], mount)


WITH_SECRETS = [
    "cluster://me:hunter2@host/x",
    "cluster://me:a/hunter2@host/x",
    "cluster://me%3Ahunter2@host/x",
    "cluster://me@corp:a/hunter2@host/x",
    "cluster://host/x?sig=hunter2",
    "simplecache::cluster://me:hunter2@host/x",
]


@pytest.mark.parametrize(
    "url", [*WITH_SECRETS, "s3://me:12/hunter2@bucket/x", "gs://bucket/x?hunter2", "http://hunter2@host/x"]
)
def test_a_url_with_a_secret_is_refused(url):
    with pytest.raises(UsageError, match="must not hold credentials") as raised:
        remote.absolute(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_secret_in_a_manifest_or_a_list_of_shards_is_refused(url, tmp_path):
    write(tmp_path, {"m.csv": f"path\n{url}.wav\n".encode(), "data.list": f"{url}.tar\n".encode()})
    for name in ("m.csv", "data.list"):
        with pytest.raises(UsageError, match="must not hold credentials"):
            GenericDataset(tmp_path / name)


def test_a_secret_in_a_rebase_reaches_no_result(run, tmp_path):
    write(tmp_path, {"m.csv": b"path\n/old/a.wav\n"})
    status, result, output = run(tmp_path / "m.csv", "--rebase", f"/old={WITH_SECRETS[0]}")
    assert (status, result) == (2, None) and "must not hold credentials" in output and "hunter2" not in output


@schemes("hf")
def test_a_result_has_the_requests_and_no_token(served, run):
    corpus(served.folder / "c", 8, max_seconds=0.06)
    status, result, output = run(f"{served.url}/c", *QUICK, "--engine", "direct", "--num-workers", 0, "--epochs", 1)
    summary = result["cases"][0]["summary"]
    assert status == 0 and summary["requests_per_s"] == pytest.approx(4 * summary["samples_per_s"]), output
    assert SECRET not in f"{result}{output}"
