"""Upgrading an output directory of inference to format 3. Each step can be repeated after a kill.

Format 1 has `.sshnn/<digest>.json` files that list only the masks that were written. Format 2 has a record for each
scan in `.sshnn/studies/` and `.sshnn/replaced/`, and its verdicts and rows only in measurements.csv.
"""

import csv
import hashlib
import io
import json
import logging
import re
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from sshnn_components.files import digest_files, digest_values, read_json, write_bytes, write_text
from sshnn_components.migrations.flag_messages import parse_flag_message

logger = logging.getLogger(__name__)

_MASK_SUFFIX = "_seg.nii.gz"
_MEASUREMENT_COLUMN = re.compile(r".+_(ml|ml_s|l_min|percent|g|cm2|m2|mm|bpm)|e[ds]_frame|method|beats")
_STATUS_COLUMNS = ("case", "uncertainty", "label_next_rank", "flags", "left_out", "verdict", "verdict_note")
_VERDICTS = {"accept": "accepted", "accepted": "accepted", "reject": "rejected", "rejected": "rejected"}
#: Format 3 derives these from the directory's state.
_STATUS_CODES = {"input_missing", "earlier_model", "mask_changed", "rerun_failed", "verdict_lapsed"}
#: Format 2 has one list of a scan's flags. These came from its image, and these from a later step than the model.
_IMAGE_CODES = {
    *("blank_image", "distribution_shift", "large_slice_spacing", "slices_are_frames", "all_slices_duplicated"),
    *("not_a_clip", "not_apical", "colour_doppler", "dual_view"),
}
_LATER_CODES = {"volume_curve_jump", "swapped_labels", "correction_far_from_model"}


def upgrade_output_directory(root: Path) -> None:
    """Upgrade the directory `root` in place, if an earlier release wrote it."""
    _archive_format_1(root)
    state = root / ".sshnn"
    if (state / "studies").is_dir():
        records = _read_records(state / "studies")
        _upgrade_table(root, {column for record in records for column in record["study"]["carried"]})
        for record in records:
            name = record["study"]["name"]
            _write_record(state / "scans", _upgrade_scan(record, has_model_mask=_copy_model_masks(root, record)))
            if (preview := state / f"studies/{digest_values(name)}.preview").exists():
                write_bytes(state / f"previews/{digest_values(name)}.txt", preview.read_bytes())
    for record in _read_records(state / "replaced"):
        *record["study"]["remarks"], reason = record["study"]["remarks"]
        failure = [{"code": "archived", "parameters": {"reason": reason}}]
        entry = _upgrade_scan(record, has_model_mask=False) | {"case_name": record["study"]["case"], "failure": failure}
        _write_record(state / "archived_scans", entry)
    for directory in filter(Path.is_dir, (state / "replaced", state / "studies")):
        shutil.rmtree(directory)


def _archive_format_1(root: Path) -> None:
    """Format 1 doesn't say which scan a mask is of, so the model's masks and the table move to `replaced/`."""
    record_paths = [path for path in root.glob(".sshnn/*.json") if re.fullmatch("[0-9a-f]{32}", path.stem)]
    if not record_paths:
        return
    paths = [] if (root / ".sshnn/studies").exists() else [root / "measurements.csv"]
    for mask_path in root.rglob(f"*{_MASK_SUFFIX}"):
        name = mask_path.relative_to(root).as_posix().removesuffix(_MASK_SUFFIX)
        record_path, format_2_path = (root / f".sshnn/{part}{digest_values(name)}.json" for part in ("", "studies/"))
        if record_path.exists() and not format_2_path.exists():
            is_image_an_input = (root / f"{name}_image{_MASK_SUFFIX}").exists()
            if hashlib.sha256(mask_path.read_bytes()).hexdigest() in read_json(record_path)["written"]:
                paths += [mask_path] if is_image_an_input else [mask_path, root / f"{name}_image.nii.gz"]
    archive = next(path for number in count(1) if not (path := root / f"replaced/{number}").exists())
    for path in filter(Path.exists, paths):
        (target := archive / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if archive.exists():
        logger.info("The masks and the table of an earlier version are now in %s.", archive)
    for path in record_paths:
        path.unlink()


def _read_records(directory: Path) -> list[dict[str, Any]]:
    records = []
    for path in sorted(directory.glob("[!.]*.json")):
        try:
            records.append(read_json(path))
        except ValueError:
            logger.warning("%s is damaged, and is ignored.", path)
    return records


def _write_record(directory: Path, record: dict[str, Any]) -> None:
    write_bytes(directory / f"{digest_values(record['name'])}.json", json.dumps({"format": 3, **record}).encode())


def _copy_model_masks(root: Path, record: dict[str, Any]) -> bool:
    """Keep a copy of the scan's mask files if they are all still the model's, and return whether they are."""
    paths = {name: root / f"{name}{_MASK_SUFFIX}" for name in record["masks"]}
    if not all(path.is_file() and digest_files([path]) in record["written"] for path in paths.values()):
        return False
    for name, path in paths.items():
        write_bytes(root / f".sshnn/model_masks/{digest_values(name)}.nii.gz", path.read_bytes())
    return True


def _upgrade_scan(record: dict[str, Any], has_model_mask: bool) -> dict[str, Any]:
    study, findings, sizes = record["study"], record["findings"], record["findings"]["sizes"]
    flags = [parse_flag_message(message, findings.get("places", {}).get(message)) for message in findings["flags"]]
    model = {
        "model_id": record["settings"],
        "uncertainty": findings["uncertainty"] or 0.0,  # not stored for a corrected mask
        "image_flags": [flag for flag in flags if flag["code"] in _IMAGE_CODES],
        "mask_flags": [flag for flag in flags if flag["code"] not in _IMAGE_CODES | _LATER_CODES],
        "view": findings["view"],
    }
    return {
        "name": study["name"],
        "description": {
            **{key: study[key] for key in ("patient", "case", "view", "phase", "phase_frames")},
            "is_tagged": study["tagged"],
            "flags": [parse_flag_message(message) for message in study["remarks"]],
            "skipped_series": study["left_out"],
            "source_description": study["made_of"],
            "metadata": study["facts"],
            "extra_columns": study["carried"],
        },
        "origin": record["origin"],
        "input_paths": [study["source"]],
        "input_digest": record["content"],
        "voxel_digest": record["pixels"],
        "protocol": record["kind"],
        "structures": record["structures"],
        "mask_names": record["masks"],
        "model": model if has_model_mask else None,
        "findings": {
            "version": 3,
            "structure_sizes": sizes["amounts"],
            "volume_curve": sizes["curve"],
            "details": sizes["details"],
            "is_calibrated": sizes["calibrated"],
            "metadata": sizes["facts"],
            "uncertainty": findings["uncertainty"],
            "flags": flags,
            "view": findings["view"],
        },
        "content_id": digest_values(record["pixels"], record["measured"]),
        "mask_files_digest": record["measured"],
        "generated_digests": record["written"],
        "has_image": record["has_image"],
        "slicer_frames": record["slicer_frames"],
        "dicom_seg_paths": record["dicom_segs"],
    }


def _upgrade_table(root: Path, list_columns: set[str]) -> None:
    """Store each row of measurements.csv with its verdict, and a snapshot without the columns that users added."""
    path = root / "measurements.csv"
    reader = csv.DictReader(io.StringIO(path.read_text("utf-8-sig", "replace") if path.exists() else ""), restval="")
    if not set(_STATUS_COLUMNS) <= set(reader.fieldnames or ()):
        return
    known = {*_STATUS_COLUMNS, *list_columns, *(f"list_{column}" for column in list_columns)}
    columns = [column for column in reader.fieldnames or () if column in known or _MEASUREMENT_COLUMN.fullmatch(column)]
    writer = csv.DictWriter(snapshot := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    for cells in reader:
        row = {column: cells[column] for column in columns} | {"verdict": _VERDICTS.get(cells["verdict"].lower(), "")}
        writer.writerow(row)
        row = {column: re.sub(r"^'(?=[=+\-@])", "", text) for column, text in row.items()}
        flags = [parse_flag_message(message) for message in row["flags"].split("; ") if message]
        record = {
            "name": row["case"],
            "values": {name: _parse_cell(name, text) for name, text in row.items() if text and name not in known},
            "flags": [flag for flag in flags if flag["code"] not in _STATUS_CODES],
            "skipped_series": [line for line in row["left_out"].split("; ") if line],
            "uncertainty": value if isinstance(value := _parse_cell("", row["uncertainty"]), float) else None,
            "review": {"verdict": row["verdict"] or None, "note": row["verdict_note"]},
        }
        _write_record(root / ".sshnn/cases", record)
    write_text(root / ".sshnn/measurements.csv", snapshot.getvalue())


def _parse_cell(column: str, text: str) -> int | float | str:
    if not re.fullmatch(r"-?\d+(\.\d+)?(e[+-]\d+)?", text):
        return text
    return int(float(text)) if column in ("ed_frame", "es_frame", "beats") else float(text)
