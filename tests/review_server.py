"""A review server on a thread of the test's process, and a client of it."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from sshnn_components import phantoms
from sshnn_components.outputs import open_output_directory
from sshnn_components.outputs.review_files import get_review_id
from sshnn_components.review.app import create_app
from sshnn_components.review.session import ReviewSession
from tests.sample_scans import AFFINE, make_cine
from tests.saving import save_nifti

TOKEN, LAUNCH_CODE = "0123abcd", "launch"


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def save_cines(directory, *names):
    for seed, name in enumerate(names, 100):
        cine, _ = make_cine(phantoms.create_short_axis_phantom(seed), (0, 1, 0.1))
        save_nifti(directory / f"{name}.nii.gz", cine, AFFINE)


class ReviewClient:
    def __init__(self, url, session=None):
        self.url, self.session = url, session
        self.http = httpx.Client(base_url=f"{url}/", timeout=180, trust_env=False)

    def get_json(self, path):
        return self.http.get(f"api/{path}").raise_for_status().json()

    def get_case(self, name):
        return self.get_json(f"cases/{get_review_id(name)}")

    def change_case(self, name, **fields):
        body = {"revision": self.get_case(name)["revision"]} | fields
        return self.http.patch(f"api/cases/{get_review_id(name)}", json=body)

    def clear_slice(self, name, slice_index=2, **fields):
        scan_id = get_review_id(name)
        _, height, width = self.get_json(f"scans/{scan_id}")["shape"]
        plane = {"scanId": scan_id, "frameIndex": 0, "sliceIndex": slice_index, "runs": [0, height * width]}
        return self.change_case(name, slices=[plane], **fields)

    def control_fine_tuning(self, action):
        return self.http.post(f"api/fine-tuning/{action}")

    def wait_until_idle(self):
        """Return the status once no job runs."""

        def get_idle_status():
            status = self.get_json("status")
            is_segmenting = status["segmentation"]["doneCount"] < status["segmentation"]["totalCount"]
            is_fine_tuning = status["fineTuning"]["state"] in ("training", "segmenting", "scoring")
            return not (is_segmenting or is_fine_tuning) and status

        return wait_until(get_idle_status)


@contextmanager
def serve_in_thread(scans_path, output_directory, bundle=None, **training_settings):
    """Yield a `ReviewClient`, with `url` and `session`."""
    session = ReviewSession(scans_path, open_output_directory(output_directory), bundle, training_settings)
    server = uvicorn.Server(uvicorn.Config(create_app(session, TOKEN, LAUNCH_CODE), log_level="warning", ws="none"))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    client = ReviewClient(f"http://127.0.0.1:{listener.getsockname()[1]}/{TOKEN}", session)
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield client
    finally:
        client.http.close()
        server.should_exit = True
        thread.join()
