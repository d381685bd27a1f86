"""What the review server refuses, on a server that the test starts."""

import json
import socket
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from sshnn_components.errors import InputError
from sshnn_components.outputs.review_files import get_review_id
from sshnn_components.review.address import open_listener
from sshnn_components.review.security import MAX_BODY_BYTES
from sshnn_components.review.server import serve_review
from tests.commands import expect_error, run_bundle
from tests.review_server import LAUNCH_CODE, TOKEN, save_cines, serve_in_thread

CASE_PATH = f"api/cases/{get_review_id('a')}"


@pytest.fixture(scope="module")
def client(mri_run, tmp_path_factory):
    """The output directory has the case a of SCANS, and the case b of another directory."""
    root = tmp_path_factory.mktemp("security")
    save_cines(root / "other", "a", "b")
    (root / "in").mkdir()
    (root / "other/a.nii.gz").rename(root / "in/a.nii.gz")
    run_bundle(mri_run, "inference", dataset_dir=root / "other", output_dir=root / "out")
    with serve_in_thread(root / "in", root / "out") as review_client:
        review_client.wait_until_idle()
        yield review_client


def send_raw_request(client, path, method="GET", body=None, headers=None):
    """Unlike httpx, this sends `path` without normalising it."""
    connection = HTTPConnection(urlsplit(client.url).netloc, timeout=60)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    connection.close()
    return response


@pytest.mark.parametrize("prefix", ["", "/wrong", f"/{TOKEN[:-1]}", f"/{TOKEN}0", "/%C3%A9"])
def test_a_request_without_the_token_is_refused(client, prefix):
    for path in ("", "api/cases", "static/dom.js"):
        assert send_raw_request(client, f"/{TOKEN}/{path}").status == 200
        assert send_raw_request(client, f"{prefix}/{path}").status == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_another_host_or_origin_is_refused(client, headers):
    body = {"revision": client.get_case("a")["revision"], "verdict": "accepted"}
    assert client.http.patch(CASE_PATH, json=body, headers=headers).status_code == 403
    assert client.http.get("api/cases", headers=headers).status_code == 403
    assert client.get_case("a")["verdict"] is None


def test_the_headers_of_an_ssh_tunnel_are_accepted(client):
    response = client.http.get("", headers={"Host": "localhost:9000", "Origin": "http://localhost:9000"})
    assert response.status_code == 200
    assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")


@pytest.mark.parametrize(
    "path",
    ["static/../app.py", "static/%2e%2e/app.py", "static/..%2fapp.py", "../in/a.nii.gz", "measurements.csv", "docs"],
)
def test_no_path_leads_to_another_file(client, path):
    assert send_raw_request(client, f"/{TOKEN}/{path}").status == 404


def test_a_scan_outside_the_two_directories_is_not_served(client):
    for suffix in ("", "/frames/0/image"):
        assert client.http.get(f"api/scans/{get_review_id('a')}{suffix}").status_code == 200
        assert client.http.get(f"api/scans/{get_review_id('b')}{suffix}").status_code == 403


def test_an_oversized_body_is_refused_whether_or_not_it_declares_its_length(client):
    path = f"/{TOKEN}/{CASE_PATH}"
    assert send_raw_request(client, path, "PATCH", headers={"Content-Length": MAX_BODY_BYTES + 1}).status == 413
    body = json.dumps({"revision": client.get_case("a")["revision"], "note": "chunked"}).encode()
    headers = {"Content-Type": "application/json"}
    assert send_raw_request(client, path, "PATCH", iter([body, b" " * MAX_BODY_BYTES]), headers).status == 413
    assert client.get_case("a")["note"] == ""
    assert send_raw_request(client, path, "PATCH", iter([body, b" "]), headers).status == 200


def test_the_launch_url_works_once(client):
    assert send_raw_request(client, f"/{LAUNCH_CODE}").getheader("location") == f"/{TOKEN}/"
    assert send_raw_request(client, f"/{LAUNCH_CODE}").status == 403


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_STATE_HOME")
def test_the_address_is_private_and_is_reused_unless_its_port_is_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def get_address(name, port=None):
        listener, address = open_listener(tmp_path / name, port)
        with listener:
            assert listener.getsockname() == ("127.0.0.1", address.port)
        return address

    first = get_address("out")
    assert get_address("out") == first
    assert get_address("copy").token != first.token
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()} == {0o600}
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    with socket.create_server(("127.0.0.1", first.port)):
        with pytest.raises(InputError, match="--port"):
            get_address("out", first.port)
        assert get_address("out").token != first.token


@pytest.mark.parametrize(
    ("scans", "masks", "bundle", "fragment"),
    [
        ("missing", "out", "acdc_ssl", "SCANS"),
        ("in", "in", "acdc_ssl", "MASKS"),
        ("in", "out", None, "--bundle"),
        ("in", "out", "acdc", "not a bundle"),
    ],
)
def test_a_mistaken_command_writes_nothing(tmp_path, scans, masks, bundle, fragment):
    (tmp_path / "in").mkdir()
    with pytest.raises(InputError, match=fragment):
        serve_review(tmp_path / scans, tmp_path / masks, bundle)
    assert list(tmp_path.rglob("*")) == [tmp_path / "in"]


def test_a_model_that_an_unfamiliar_directory_names_is_not_loaded(segment, mri_run, acdc, tmp_path, monkeypatch):
    segment(mri_run, dataset_dir=acdc / "training/patient001/patient001_frame01.nii.gz")
    monkeypatch.setattr("sshnn_components.review.session.load_bundle", lambda _: pytest.fail("its config was read"))
    with expect_error("configs can run code", f"--bundle {mri_run.resolve()}"):
        serve_review(acdc, tmp_path / "out", opens_browser=False)
