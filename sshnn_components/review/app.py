"""The web application. static/types.js has the types of its JSON."""

import json
import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from sshnn_components.errors import InputError
from sshnn_components.outputs import StaleRevisionError
from sshnn_components.review.cases import CaseChange, CaseService, Layer
from sshnn_components.review.monai_label import create_monai_label_router
from sshnn_components.review.security import SecurityMiddleware
from sshnn_components.review.session import ReviewSession
from sshnn_components.review.worklist import UnknownIdError

_STATIC_DIRECTORY = Path(__file__).with_name("static")
#: The page merges after 409, rolls a change back after 410 and 422, and otherwise sends it again.
_STATUS_CODES = {PermissionError: 403, StaleRevisionError: 409, UnknownIdError: 410, InputError: 422, OSError: 500}


def create_app(session: ReviewSession, token: str, launch_code: str | None = None) -> FastAPI:
    """Return the application, which starts and closes `session`. See `SecurityMiddleware` for the other arguments."""

    @asynccontextmanager
    async def run_session(_: FastAPI) -> AsyncIterator[None]:
        session.start_jobs()
        yield
        await run_in_threadpool(session.close)

    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=run_session)
    app.add_middleware(SecurityMiddleware, token=token, launch_code=launch_code)
    for error_type in _STATUS_CODES:
        app.add_exception_handler(error_type, _respond_to_error)
    app.exception_handler(RequestValidationError)(_respond_to_invalid_request)
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may have another type, which modules can't have
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.add_api_route("/", lambda: FileResponse(_STATIC_DIRECTORY / "index.html"))
    app.include_router(_create_page_router(session), prefix="/api")
    app.include_router(create_monai_label_router(session))
    return app


def _create_page_router(session: ReviewSession) -> APIRouter:
    async def track_request() -> AsyncIterator[None]:
        with session.priority.track_request():
            yield

    router, service = APIRouter(dependencies=[Depends(track_request)]), CaseService(session)

    @router.get("/status")
    def get_status() -> Response:
        return _encode_json(session.get_status() | {"worklistRevision": service.worklist.read_entries()[0]})

    @router.get("/cases")
    def list_cases() -> Response:
        return _encode_json(service.worklist.read_entries()[1])

    @router.get("/cases/{case_id}")
    def get_case(case_id: str) -> Response:
        return _encode_json(service.read_case(case_id))

    @router.patch("/cases/{case_id}")
    def change_case(case_id: str, change: CaseChange) -> Response:
        return _encode_json(service.change_case(case_id, change))

    @router.get("/scans/{scan_id}")
    def get_geometry(scan_id: str) -> Response:
        return _encode_json(service.read_geometry(scan_id))

    @router.get("/scans/{scan_id}/frames/{frame_index}/{layer}")
    def get_frame(scan_id: str, frame_index: int, layer: Layer) -> Response:
        return Response(service.read_frame(scan_id, frame_index, layer), media_type="application/octet-stream")

    @router.post("/fine-tuning/{action}", status_code=204)
    def control_fine_tuning(action: Literal["start", "cancel", "undo"]) -> None:
        getattr(session.fine_tuning, f"{action}_round")()

    return router


def _encode_json(content: Any, status_code: int = 200) -> Response:
    """Unlike FastAPI's encoder, this is fast on long lists, and escapes the surrogates of a name that is not UTF-8."""
    return Response(json.dumps(content, allow_nan=False), status_code, media_type="application/json")


def _respond_to_error(_: Request, error: Exception) -> Response:
    status_code = next(code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type))
    return _encode_json({"detail": str(error)}, status_code)


def _respond_to_invalid_request(_: Request, error: RequestValidationError) -> Response:
    first_error = error.errors()[0]
    return _encode_json({"detail": f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"}, 422)
