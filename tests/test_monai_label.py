"""The review server's MONAI Label API, called by monailabel's unchanged client as its 3D Slicer module calls it."""

from contextlib import contextmanager
from urllib.parse import quote_plus

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from sshnn_components.io.nrrd import write_segmentation
from sshnn_components.workflows import load_bundle
from tests.commands import read_table, read_voxels
from tests.review_server import serve_in_thread, wait_until
from tests.sample_scans import AFFINE, CINE, CINE_LABELS, CLIP, ECHO_AFFINE, SPACING
from tests.saving import save_nifti

monailabel = pytest.importorskip("monailabel.client.client", reason="pip install --no-deps monailabel==0.8.5")
requests = pytest.importorskip("requests")

LABEL_NAMES = {"RV": 1, "myocardium": 2, "LV": 3}
ED_ID, ES_ID = "anna #1_ED_frame1", "anna #1_ES_frame3"


@contextmanager
def serve_scans(bundle, tmp_path):
    """Yield a client and the session of a server for tmp_path/scans and tmp_path/masks."""
    scans = tmp_path / "scans"
    contents = {path: path.read_bytes() for path in scans.iterdir()}
    with serve_in_thread(scans, tmp_path / "masks", bundle) as server:
        server.wait_until_idle()
        yield monailabel.MONAILabelClient(server.url, str(tmp_path), "user"), server.session
    assert {path: path.read_bytes() for path in scans.iterdir()} == contents


@pytest.fixture
def cine_server(mri_run, tmp_path):
    save_nifti(tmp_path / "scans/anna #1.nii.gz", CINE, AFFINE)
    with serve_scans(mri_run, tmp_path) as server:
        yield server


def download_image(client, sample, directory):
    response = requests.get(f"{client.get_server_url()}/datastore/image?image={quote_plus(sample['id'])}")
    (path := directory / sample["name"]).write_bytes(response.content)
    return sitk.ReadImage(str(path))


def get_voxels(image):
    return sitk.GetArrayFromImage(image).T


def save_label(path, voxels, reference):
    label = sitk.GetImageFromArray(voxels.T.astype(np.uint8))
    label.CopyInformation(reference)
    sitk.WriteImage(label, str(path))
    return str(path)


@contextmanager
def expect_status(status_code, fragment):
    with pytest.raises(monailabel.MONAILabelClientException) as caught:
        yield
    assert f"Status: {status_code};" in caught.value.msg
    assert fragment in caught.value.msg


def test_the_client_segments_submits_trains_and_segments_again(cine_server, tmp_path):
    client, session = cine_server
    info = client.info()
    (model_name,) = info["models"]
    assert not client.auth_enabled()
    assert not client.train_status(check_if_running=True)
    assert (info["labels"], info["datastore"]) == (list(LABEL_NAMES), {"total": 2, "completed": 0})

    sample = client.next_sample(next(iter(info["strategies"])), {})
    image = download_image(client, sample, tmp_path)
    assert sample["id"] == ED_ID
    assert np.array_equal(get_voxels(image), CINE[..., 0])
    path, parameters = client.infer(model_name, ED_ID, {"result_extension": ".nrrd", "result_dtype": "uint8"})
    label, model_mask = sitk.ReadImage(path), read_voxels(tmp_path / "masks/anna #1_seg.nii.gz")
    assert parameters["label_names"] == LABEL_NAMES
    assert np.array_equal(get_voxels(label), model_mask[..., 0])
    for get_geometry in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert get_geometry(label) == pytest.approx(get_geometry(image), abs=1e-4)

    # Slicer numbers the segments in the order of its list, which users can change.
    label_info = [{"name": name, "idx": index} for index, name in enumerate(["LV", "RV", "myocardium"], 1)]
    path = save_label(tmp_path / "label.nii.gz", np.array([0, 2, 3, 1])[CINE_LABELS[..., 0]], image)
    assert client.save_label(ED_ID, path, params={"label_info": label_info})["not_yet_reviewed"] == [ES_ID]
    model_mask[..., 0] = CINE_LABELS[..., 0]
    assert np.array_equal(read_voxels(tmp_path / "masks/anna #1_seg.nii.gz"), model_mask)
    assert np.array_equal(read_voxels(client.download_label(ED_ID, "final")), CINE_LABELS[..., 0])
    assert client.next_sample("first", {})["id"] == ES_ID
    client.save_label(ES_ID, client.download_label(ES_ID, "original"))
    assert client.next_sample("random", {}) == {}
    assert client.info()["datastore"] == {"total": 2, "completed": 2}

    options = info["trainers"][model_name]["config"] | {"max_steps": 6}
    assert client.train_start(model_name, options)["status"] == "RUNNING"
    wait_until(lambda: not session.fine_tuning.is_running)
    assert not client.train_status(check_if_running=True)
    assert client.train_status()["status"] == "DONE", client.train_status()
    expected = load_bundle(session.bundle).segment(image).mask
    assert not np.array_equal(expected.T, get_voxels(label))
    assert np.array_equal(read_voxels(client.infer(model_name, ED_ID, {})[0]), expected.T)
    (row,) = read_table(tmp_path / "masks/measurements.csv")
    assert row["verdict"] == "accepted"
    assert float(row["lv_edv_ml"]) == pytest.approx(
        (CINE_LABELS[..., 0] == 3).sum() * np.prod(SPACING) / 1000, abs=0.01
    )


def test_labels_are_matched_by_name_and_bad_ones_change_nothing(cine_server, tmp_path):
    (client, session), labels = cine_server, CINE_LABELS[..., 0].astype(np.uint8)
    image = download_image(client, client.next_sample("first", {}), tmp_path)
    path, revision = save_label(tmp_path / "a.nii.gz", labels, image), session.editor.list_cases()[0].revision
    with expect_status(422, "'scar' is none of"):
        client.save_label(ED_ID, path, params={"label_info": [{"name": "scar", "idx": 1}]})
    with expect_status(422, "unknown label value 2, 3"):
        client.save_label(ED_ID, path, params={"label_info": [{"name": "RV", "idx": 1}]})
    with expect_status(422, "another grid"):
        client.save_label(ED_ID, str(save_nifti(tmp_path / "b.nii.gz", labels[1:], AFFINE)))
    with expect_status(422, "would be empty"):
        client.save_label(ED_ID, save_label(tmp_path / "c.nii.gz", labels * 0, image))
    with expect_status(410, "no segmented image"):
        client.save_label("anna #1_ED_frame5", path)
    with expect_status(422, "No case is accepted"):
        client.train_start(None, {})
    assert session.editor.list_cases()[0].revision == revision

    segments = [("left ventricle", 1, (0, 0, 0)), ("myocardium", 2, (0, 0, 0)), ("RV", 3, (0, 0, 0))]
    write_segmentation(tmp_path / "d.seg.nrrd", np.array([0, 3, 2, 1], np.uint8)[labels], AFFINE, segments)
    client.save_label(ED_ID, str(tmp_path / "d.seg.nrrd"))
    assert np.array_equal(read_voxels(tmp_path / "masks/anna #1_seg.nii.gz")[..., 0], labels)


def test_a_correction_from_the_browser_is_replaced_only_by_a_second_submission(cine_server):
    client, session = cine_server
    path = client.infer("acdc_ssl", client.next_sample("first", {})["id"], {})[0]
    loaded = session.editor.load_scan("anna #1")
    plane = np.ones(loaded.grid_mapping.reorient_voxels(loaded.classes).shape[2:], np.uint8)
    session.editor.save_correction("anna #1", {(0, 0): plane}, session.editor.list_cases()[0].revision)
    assert client.next_sample("first", {}) == {}
    with expect_status(409, "corrected elsewhere"):
        client.save_label(ED_ID, path)
    client.save_label(ED_ID, path)
    assert not session.editor.load_scan("anna #1").entry.is_corrected


def test_an_uploaded_volume_is_segmented_and_becomes_a_case_only_when_added(cine_server, mri_run, tmp_path):
    client, session = cine_server
    path = str(save_nifti(tmp_path / "volume.nii.gz", CINE[..., 1], AFFINE))
    expected, session_id = load_bundle(mri_run).segment(path).mask, client.create_session(path)["session_id"]
    assert client.get_session(session_id)
    for source in ({"session_id": session_id}, {"file": path}):
        assert np.array_equal(read_voxels(client.infer("acdc_ssl", "volume", {}, **source)[0]), expected)
    client.remove_session(session_id)
    with expect_status(404, "expired"):
        client.get_session(session_id)
    assert len(session.editor.list_cases()) == 1

    for _ in range(2):
        name = client.upload_image(path, "../../scans/ben")["stored_as"]
    client.save_label("../../scans/ben", str(save_nifti(tmp_path / "label.nii.gz", CINE_LABELS[..., 1], AFFINE)))
    assert [path.name for path in (tmp_path / "masks/uploads").iterdir()] == [f"{name}.nii.gz"]
    assert np.array_equal(read_voxels(tmp_path / f"masks/{name}_seg.nii.gz"), CINE_LABELS[..., 1])
    assert {record.name: record.verdict for record in session.editor.list_cases()} == {
        "anna #1": None,
        name: "accepted",
    }


def test_uploads_have_the_limits_of_files_and_requests_need_the_token(cine_server, tmp_path):
    client, _ = cine_server
    header = nib.Nifti1Header()
    header.set_data_shape((30_000, 30_000, 30))
    header["vox_offset"] = 352
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    nrrd.write(str(tmp_path / "detached.nhdr"), CINE[..., 0], relative_data_path=False)
    (tmp_path / "detached.nhdr").rename(tmp_path / "detached.nrrd")
    (tmp_path / "empty.nrrd").touch()
    (tmp_path / "a.mhd").touch()
    errors = {"huge.nii": "over the limit", "detached.nrrd": "data file", "empty.nrrd": "unreadable", "a.mhd": "end in"}
    for name, fragment in errors.items():
        with expect_status(422, fragment):
            client.create_session(str(tmp_path / name))
    url = client.get_server_url()
    assert requests.get(url.rpartition("/")[0] + "/info/").status_code == 403
    assert requests.get(f"{url}/info/", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_an_echo_frame_is_blank_outside_its_sector_and_its_label_reaches_its_frame(echo_run, tmp_path):
    clip = np.pad(CLIP, ((40, 40), (20, 20), (0, 0)))
    clip[2:30:3, 2:8] = clip.max()  # burned-in text
    save_nifti(tmp_path / "scans/a_4CH.nii.gz", clip, ECHO_AFFINE)
    with serve_scans(echo_run, tmp_path) as (client, _):
        sample = [client.next_sample("first", {}) for _ in range(2)][-1]
        image = download_image(client, sample, tmp_path)
        voxels, expected = get_voxels(image), read_voxels(tmp_path / "masks/a_4CH_seg.nii.gz")
        assert (sample["id"], voxels.shape) == ("a_4CH_ES_frame3", (*clip.shape[:2], 1))
        assert not voxels[:32, :10].any()
        assert np.array_equal(voxels[expected[..., 2] > 0, 0], clip[expected[..., 2] > 0, 2])
        label = get_voxels(
            sitk.ReadImage(client.infer("camus_retrain", sample["id"], {"result_extension": ".nrrd"})[0])
        )
        label[: len(label) // 2][label[: len(label) // 2] == 3] = 0
        client.save_label(sample["id"], save_label(tmp_path / "label.nii.gz", label, image))
    assert not np.array_equal(expected[..., 2], label[..., 0])
    expected[..., 2] = label[..., 0]
    assert np.array_equal(read_voxels(tmp_path / "masks/a_4CH_seg.nii.gz"), expected)
