"""A URL's credentials are removed before it is printed or stored."""

import pytest

from vidprep.storage import strip_credentials


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:secret@host/data/?token=secret", "https://host/data"),
        ("https://me:se/cr/et@host/data", "https://host/data"),
        ("https://me:secret@host/gate@0-5", "https://host/gate@0-5"),
        ("https://host:8080/gate@0-5", "https://host:8080/gate@0-5"),
        ("https://[::1]:8080/gate@0-5", "https://[::1]:8080/gate@0-5"),
        ("hf://datasets/owner/name@main/data", "hf://datasets/owner/name@main/data"),
        ("zip://a.avi::s3://bucket/b@1.zip", "zip://a.avi::s3://bucket/b@1.zip"),
    ],
)
def test_only_credentials_are_stripped(url, expected):
    assert strip_credentials(url) == expected
