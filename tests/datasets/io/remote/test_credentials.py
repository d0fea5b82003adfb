"""AWS profiles. The store and the machine's metadata service are both the test's own server."""

import pickle
import sys

import pytest

import asyncloader as al
from asyncloader.errors import DownloadError
from tests.datasets.io.remote.support import QUICK


@pytest.fixture
def dataset(server, tmp_path, monkeypatch, no_ambient_settings):
    keys = "aws_access_key_id = dummy-profile\naws_secret_access_key = dummy"
    (tmp_path / "credentials").write_text(f"[work]\n{keys}\n")
    (tmp_path / "config").write_text("[profile work]\nregion = eu-north-1\n")
    variables = {
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_PROFILE": "work",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": server.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    server.files["b/a"] = b"abc"
    ours = {"endpoint": server.url, "metadata_endpoint": server.url, **QUICK}
    return lambda **options: al.datasets.FileDataset("s3://b/a", storage_options=ours | options)


@pytest.mark.parametrize("region", [None, "us-west-2"])
def test_a_profile_gives_its_keys_and_region_also_after_pickling(server, dataset, region):
    made = dataset(region=region)
    assert made[0] == pickle.loads(pickle.dumps(made))[0] == b"abc"
    for request in server.requests:
        assert "=dummy-profile/" in request.authorization
        assert f"/{region or 'eu-north-1'}/" in request.authorization


def test_other_keys_come_before_a_profile(server, dataset, monkeypatch):
    dataset(skip_signature=True)[0]
    dataset(config={"aws_access_key_id": "dummy-option", "aws_secret_access_key": "dummy"})[0]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    dataset()[0]
    unsigned, option, variable = (request.authorization for request in server.requests)
    assert unsigned is None
    assert "=dummy-option/" in option
    assert "=dummy-variable/" in variable


@pytest.mark.parametrize("cause", ["could not be found", "pip install boto3"])
def test_a_profile_that_cannot_be_used_is_told(server, dataset, monkeypatch, cause):
    monkeypatch.setenv("AWS_PROFILE", "other")
    if "boto3" in cause:
        monkeypatch.setitem(sys.modules, "obstore.auth.boto3", None)
    with pytest.warns(match=cause), pytest.raises(DownloadError, match="credential_provider"):
        dataset()[0]
    assert server.requests == []


def test_a_machine_without_keys_is_not_taken_for_a_missing_file(server, dataset, monkeypatch):
    monkeypatch.delenv("AWS_PROFILE")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    with pytest.raises(DownloadError, match=r"no keys for 's3://b/a'.*404.*AWS_PROFILE"):
        dataset()[0]
    assert [request.path for request in server.requests] == ["latest/api/token"]
