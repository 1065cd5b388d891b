"""Writing to a URL with limited rights, and beside another writer."""

import contextlib
import shutil
from pathlib import Path

import pytest
from helpers import hash_files, run_cli
from s3_proxy import ACCESS_DENIED, Refusal, filter_s3_requests

import vidprep
from vidprep.builder import mirror
from vidprep.storage import RemoteLocation, RemoteLock, open_location

pytestmark = pytest.mark.usefixtures("short_backoff")

SPLIT_OPTIONS = ["--test", "0.5", "--name", "extra"]


@pytest.fixture
def dataset_url(s3, dataset_directory, tmp_path):
    s3.put(f"{dataset_directory}/", f"bucket/{tmp_path.name}", recursive=True)
    return f"s3://bucket/{tmp_path.name}"


def run_on_other_machine(*arguments, expected_status=0):
    """Another working directory shares no local lock and no local copy with this one."""
    Path("other").mkdir(exist_ok=True)
    with contextlib.chdir("other"):
        return run_cli(*arguments, expected_status=expected_status)


def assert_equals_local_split(s3, url, dataset_directory, *split_options):
    shutil.copytree(dataset_directory, "expected")
    run_cli("split", "expected", *split_options)
    s3.get(f"{url}/", "actual", recursive=True)
    assert hash_files("actual") == hash_files("expected")


def test_build_needs_rights_to_its_prefixes_alone(s3, source_directory, dataset_directory):
    s3.put(f"{source_directory}/", "bucket/team/clips", recursive=True)

    def refuse_other_prefixes(request):
        if not (request.listed_prefix or request.key).startswith(("team/clips/", "team/out/")):
            return ACCESS_DENIED
        # Without the right to list the whole bucket, an absent key is refused instead of reported.
        is_read = request.key and request.method in ("GET", "HEAD")
        return ACCESS_DENIED if is_read and not s3.isfile(f"bucket/{request.key}") else None

    with filter_s3_requests(refuse_other_prefixes):
        run_cli("build", "folder", "s3://bucket/team/clips", "--out", "s3://bucket/team/out")
    s3.get("bucket/team/out/", "actual", recursive=True)
    assert hash_files("actual") == hash_files(dataset_directory)


def test_output_without_write_access_is_refused_before_encoding(s3, source_directory):
    with filter_s3_requests(lambda request: ACCESS_DENIED if request.method == "PUT" else None):
        output = run_cli("build", "folder", source_directory, "--out", "s3://bucket/read-only", expected_status=1)
    assert "access was refused" in output
    assert not list(Path().iterdir())


def test_output_can_be_on_a_file_system_with_directories_and_no_buckets(source_directory, dataset_directory):
    run_cli("build", "folder", source_directory, "--out", f"local://{Path.cwd()}/new/out")
    assert hash_files("new/out") == hash_files(dataset_directory)


@pytest.mark.parametrize("arguments", [["info"], ["build", "folder"]], ids=["dataset", "source"])
def test_expired_session_token_is_named_and_not_retried(arguments, s3):
    requests = []

    def refuse_token(request):
        requests.append(request)
        return Refusal(400, "ExpiredToken")

    with filter_s3_requests(refuse_token):
        output = run_cli(*arguments, "s3://bucket/clips", expected_status=1)
    assert "the session token has expired or is invalid. Log in again" in output
    assert len(requests) < 9  # Retries would make at least nine.


@pytest.mark.parametrize("paused_path", ["manifests/extra.csv", "dataset.json"])
def test_commit_during_another_commit_fails_and_writes_nothing(
    paused_path, s3, dataset_url, dataset_directory, monkeypatch
):
    upload_file = mirror._Mirror._upload_file
    Path("other").mkdir()
    with contextlib.ExitStack() as loser:
        with contextlib.chdir("other"):
            output = loser.enter_context(mirror.open_output(open_location(dataset_url), includes_shards=False))
        run_cli("split", output.directory, *SPLIT_OPTIONS, "--seed", 2)
        errors = []

        def commit_loser_and_upload(self, path):
            if path == paused_path and not errors:
                with pytest.raises(vidprep.ResourceError, match="Another build is uploading") as error:
                    loser.close()
                errors.append(error)
            upload_file(self, path)

        monkeypatch.setattr(mirror._Mirror, "_upload_file", commit_loser_and_upload)
        run_cli("split", dataset_url, *SPLIT_OPTIONS, "--seed", 1)
    assert len(errors) == 1
    assert_equals_local_split(s3, dataset_url, dataset_directory, *SPLIT_OPTIONS, "--seed", 1)


def test_one_of_two_writers_that_both_found_no_lock_gets_it(s3, monkeypatch):
    first, second = (RemoteLock(open_location("s3://bucket/race"), Path(name)) for name in ("first", "second"))
    create_if_absent = RemoteLocation.create_if_absent
    with contextlib.ExitStack() as stack:

        def let_first_writer_overtake(self, data):
            monkeypatch.setattr(RemoteLocation, "create_if_absent", create_if_absent)
            stack.enter_context(first.acquire())
            create_if_absent(self, data)

        monkeypatch.setattr(RemoteLocation, "create_if_absent", let_first_writer_overtake)
        with pytest.raises(vidprep.ResourceError, match=r"delete s3://bucket/race/\.vidprep-lock"), second.acquire():
            pass
        assert s3.cat("bucket/race/.vidprep-lock") == Path("first").read_bytes()
    assert not s3.exists("bucket/race")


def test_lock_works_on_a_server_without_conditional_writes(s3):
    def refuse_conditions(request):
        return Refusal(501, "NotImplemented") if "If-None-Match" in request.headers else None

    with filter_s3_requests(refuse_conditions), RemoteLock(open_location("s3://bucket/plain"), Path("token")).acquire():
        assert s3.cat("bucket/plain/.vidprep-lock") == Path("token").read_bytes()


def test_lock_left_by_a_lost_connection_stops_others_until_the_same_command_finishes(
    s3, dataset_url, dataset_directory
):
    arguments = ["split", dataset_url, *SPLIT_OPTIONS]
    is_disconnected = False

    def refuse_from_the_commit_on(request):
        nonlocal is_disconnected
        is_disconnected |= request.method == "PUT" and request.key.endswith("dataset.json")
        return ACCESS_DENIED if is_disconnected else None

    with filter_s3_requests(refuse_from_the_commit_on):
        run_cli(*arguments, expected_status=1)
    assert "Another build is uploading" in run_on_other_machine(*arguments, expected_status=1)
    run_cli(*arguments)
    assert not list(Path().rglob(".vidprep-*"))
    assert_equals_local_split(s3, dataset_url, dataset_directory, *SPLIT_OPTIONS)


def test_build_with_no_changes_does_not_delete_a_file_that_another_build_committed(s3, dataset_url, dataset_directory):
    """The index is left by an interrupted upload, so it looks unused until that upload is repeated."""
    shutil.copytree(dataset_directory, "newer")
    run_cli("split", "newer", *SPLIT_OPTIONS)
    (index_path,) = Path("newer").glob("index-*")
    s3.put(str(index_path), f"{dataset_url}/{index_path.name}")
    with (
        pytest.raises(vidprep.ResourceError, match="Another build has changed"),
        mirror.open_output(open_location(dataset_url), includes_shards=False) as output,
    ):
        (output.directory / index_path.name).unlink()
        run_on_other_machine("split", dataset_url, *SPLIT_OPTIONS)
    assert_equals_local_split(s3, dataset_url, dataset_directory, *SPLIT_OPTIONS)
