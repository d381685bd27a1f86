"""The offline review page: the review server's viewer, read-only, on the files in review/."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from sshnn_components.outputs.cases import Case
from sshnn_components.outputs.reports.case_json import describe_case, describe_worklist_entry
from sshnn_components.outputs.reports.pages import render_template, write_page
from sshnn_components.outputs.review_files import ReviewFiles, get_case_key, get_review_id, get_sprite_sheet_key

PAGE = "review.html"
_STATIC_DIRECTORY = files("sshnn_components") / "review" / "static"


def get_case_url(case: Case) -> str:
    """Return the URL of `case` on the review page, relative to the output directory."""
    return f"{PAGE}#{get_review_id(case.name)}"


def write_review_page(output_directory: Path, cases: Sequence[Case], demo: bool) -> None:
    """Write the review page of `cases` and their details into `output_directory`. `demo` adds the demo's notice."""
    review_files = ReviewFiles(output_directory)
    for case in cases:
        review_files.write_script(get_case_key(case.name), describe_case(case))
    review_files.remove_other_cases({get_case_key(case.name) for case in cases})
    write_page(output_directory / PAGE, PAGE, **_build_page_context(cases, [], demo))


def render_standalone_page(output_directory: Path, cases: Sequence[Case], demo: bool) -> str:
    """Return a review page of `cases` that embeds their files from `output_directory`. `demo` adds the demo notice."""
    keys = [get_case_key(case.name) for case in cases]
    keys += [get_sprite_sheet_key(scan.name) for case in cases for scan, _ in case.scans]
    scripts = [ReviewFiles(output_directory).get_path(key).read_text("utf-8") for key in keys]
    return render_template(PAGE, **_build_page_context(cases, scripts, demo))


def _build_page_context(cases: Sequence[Case], embedded_scripts: list[str], demo: bool) -> dict[str, Any]:
    """Return the template's variables. A file URL cannot import modules, so an import map has them as data URLs."""
    modules = {}
    for path in sorted(_STATIC_DIRECTORY.iterdir(), key=lambda path: path.name):
        if path.name.endswith(".js"):
            source = path.read_bytes().replace(b'from "./', b'from "')  # a data URL has no relative imports
            modules[path.name] = f"data:text/javascript;base64,{base64.b64encode(source).decode()}"
    index_page = (_STATIC_DIRECTORY / "index.html").read_text("utf-8")
    return {
        "style": (_STATIC_DIRECTORY / "review.css").read_text("utf-8"),
        "body": index_page.partition("<body>")[2].partition("</body>")[0],
        "import_map": {"imports": modules},
        "worklist": [describe_worklist_entry(case) for case in cases],
        "embedded_scripts": embedded_scripts,
        "demo": demo,
    }
