"""The routes that monailabel's client and its 3D Slicer module call."""

import json
import secrets
import threading
from collections import OrderedDict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, HTTPException, Response, UploadFile
from pydantic import BaseModel, ValidationError
from urllib3 import encode_multipart_formdata

from sshnn_components import __version__
from sshnn_components.bundle.configs import read_metadata
from sshnn_components.errors import InputError, check_choice
from sshnn_components.io import Scan, read_scan
from sshnn_components.review.monai_label.datastore import STRATEGIES, Datastore, LabelTag
from sshnn_components.review.monai_label.training import TrainingRequest, describe_task, get_training_statistics
from sshnn_components.review.monai_label.transfer import (
    NIFTI_SUFFIX,
    LabelName,
    encode_nifti,
    encode_nrrd,
    receive_upload,
)
from sshnn_components.review.session import ReviewSession

_MAX_SESSION_COUNT = 4


class _LabelParameters(BaseModel):
    label_info: list[LabelName] = []


class _InferenceParameters(BaseModel):
    result_extension: Literal[".nii.gz", ".nrrd", ".seg.nrrd"] = ".nii.gz"


class _SessionImages:
    """The images of the last few MONAI Label sessions, which exist only in memory. It is thread-safe."""

    def __init__(self) -> None:
        self._scans, self._lock = OrderedDict[str, Scan](), threading.Lock()

    def add_scan(self, scan: Scan) -> str:
        """Keep `scan`, and return its session ID."""
        with self._lock:
            self._scans[session_id := secrets.token_hex(16)] = scan
            if len(self._scans) > _MAX_SESSION_COUNT:
                self._scans.popitem(last=False)
        return session_id

    def get_scan(self, session_id: str) -> Scan:
        """Return the image of `session_id`."""
        if (scan := self._scans.get(session_id)) is None:
            raise HTTPException(404, f"The session {session_id!r} has expired. Load the volume again.")
        return scan

    def remove_scan(self, session_id: str) -> None:
        """Forget the image of `session_id`, if there is one."""
        with self._lock:
            self._scans.pop(session_id, None)


def create_monai_label_router(session: ReviewSession) -> APIRouter:
    """Return the routes of MONAI Label's API for `session`."""
    router, datastore = APIRouter(), Datastore(session)
    model_name = read_metadata(session.bundle).get("name") or session.bundle.name  # a fine-tuned run keeps it

    @router.get("/auth/")
    def get_authentication() -> dict[str, Any]:
        return {"enabled": False}  # the token is in the URL

    @router.get("/info/")
    def get_info() -> dict[str, Any]:
        labels, description = datastore.get_label_names(), f"Segments {session.segmenter.protocol.title}"
        model = {"type": "segmentation", "labels": labels, "dimension": 3, "description": description, "config": {}}
        trainer = {"description": "Fine-tunes on the accepted cases", "config": TrainingRequest().model_dump()}
        return {
            "name": f"sshnn: {model_name}",
            "description": description,
            "version": __version__,
            "labels": list(labels),
            "models": {model_name: model},
            "trainers": {model_name: trainer},
            "strategies": {name: {"description": text} for name, (text, _) in STRATEGIES.items()},
            "scoring": {},
            "train_stats": {model_name: get_training_statistics(session)},
            "datastore": datastore.count_samples(),
        }

    _add_datastore_routes(router, datastore)
    _add_inference_routes(router, session, datastore, model_name)
    _add_training_routes(router, session, model_name)
    return router


def _add_datastore_routes(router: APIRouter, datastore: Datastore) -> None:
    @router.post("/activelearning/{strategy}")
    def select_next_sample(strategy: str) -> dict[str, Any]:
        check_choice("strategy", strategy, STRATEGIES)
        sample = datastore.select_next_sample(strategy)
        return sample.describe_image() if sample else {}

    @router.get("/datastore/")
    def list_samples(output: Literal["stats", "all"] = "stats") -> dict[str, Any]:
        return {"objects": datastore.list_objects()} if output == "all" else datastore.count_samples()

    @router.put("/datastore/")
    def add_image(image: str, file: UploadFile) -> dict[str, Any]:
        sample = datastore.add_image(image, _read_upload(file))
        return {"image": image, "stored_as": sample.image_id}

    @router.get("/datastore/image")
    def download_image(image: str) -> Response:
        volume = datastore.read_image(sample := datastore.find_sample(image))
        return _create_file_response(encode_nifti(volume.array, volume), sample.file_name)

    @router.get("/datastore/label")
    def download_label(label: str, tag: LabelTag = "final") -> Response:
        sample = datastore.find_sample(label)
        content = encode_nifti(datastore.read_label(sample, tag), datastore.read_image(sample))
        return _create_file_response(content, f"label{NIFTI_SUFFIX}")

    @router.put("/datastore/label")
    def submit_label(
        image: str, label: UploadFile, params: Annotated[str, Form()] = "{}", tag: Literal["final"] = "final"
    ) -> dict[str, Any]:
        sample, parameters = datastore.find_sample(image), _parse_parameters(_LabelParameters, params)
        with receive_upload(label) as path:
            classes = datastore.read_label_file(sample, path, parameters.label_info)
        unreviewed_ids = [other.image_id for other in datastore.submit_label(sample, classes)]
        return {"image": image, "label": image, "tag": tag, "not_yet_reviewed": unreviewed_ids}


def _add_inference_routes(router: APIRouter, session: ReviewSession, datastore: Datastore, model_name: str) -> None:
    session_images = _SessionImages()

    @router.put("/session/")
    def create_session(files: UploadFile) -> dict[str, Any]:
        return get_session(session_images.add_scan(_read_upload(files)))

    @router.get("/session/{session_id}")
    def get_session(session_id: str) -> dict[str, Any]:
        return {"session_id": session_id, "session_info": {"shape": session_images.get_scan(session_id).array.shape}}

    @router.delete("/session/{session_id}")
    def remove_session(session_id: str) -> dict[str, Any]:
        session_images.remove_scan(session_id)
        return {"session_id": session_id}

    @router.post("/infer/{model}")
    def run_inference(
        model: str,
        image: str = "",
        session_id: str = "",
        params: Annotated[str, Form()] = "{}",
        file: UploadFile | None = None,
    ) -> Response:
        check_choice("model", model, [model_name])
        suffix, segmenter = _parse_parameters(_InferenceParameters, params).result_extension, session.segmenter
        if file or session_id:
            scan = _read_upload(file) if file else session_images.get_scan(session_id)
            classes = segmenter(scan).classes
        else:
            sample = datastore.find_sample(image)
            scan, classes = datastore.read_image(sample), datastore.predict_classes(sample)
        content = (
            encode_nifti(classes, scan) if suffix == NIFTI_SUFFIX else encode_nrrd(classes, scan, segmenter.anatomy)
        )
        return _create_multipart_response({"label_names": datastore.get_label_names()}, content, suffix)


def _add_training_routes(router: APIRouter, session: ReviewSession, model_name: str) -> None:
    @router.get("/train/")
    def get_training_task(check_if_running: bool = False) -> dict[str, Any]:
        task = describe_task(session)
        if task is None or (check_if_running and task["status"] != "RUNNING"):
            raise HTTPException(404, "No fine-tuning is running.")
        return task

    @router.post("/train/")
    @router.post("/train/{model}")
    def start_training(request: TrainingRequest | None = None, model: str = model_name) -> dict[str, Any]:
        check_choice("model", model, [model_name])
        session.fine_tuning.start_round(request.model_dump(exclude_defaults=True) if request else None)
        return get_training_task()

    @router.delete("/train/")
    def stop_training() -> dict[str, Any]:
        session.fine_tuning.cancel_round()
        return describe_task(session) or {}


def _read_upload(upload: UploadFile) -> Scan:
    with receive_upload(upload) as path:
        return read_scan(path)


def _parse_parameters[Parameters: BaseModel](schema: type[Parameters], text: str) -> Parameters:
    """Parse the form field `params`, whose `text` is JSON."""
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, ('params', *first_error['loc'])))}: {first_error['msg']}") from None


def _create_file_response(content: bytes, file_name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")


def _create_multipart_response(parameters: dict[str, Any], content: bytes, suffix: str) -> Response:
    """The client saves `content` under its file name, so that is unique."""
    label_file = f"label_{secrets.token_hex(8)}{suffix}", content, "application/octet-stream"
    body, media_type = encode_multipart_formdata({"params": json.dumps(parameters), "image": label_file})
    return Response(body, media_type=media_type)
