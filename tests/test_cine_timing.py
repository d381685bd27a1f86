"""Aligning a cine's phases across slices: prospective gating, real-time acquisition and missing files."""

import numpy as np
import pydicom
import pytest

from sshnn_components.errors import InputError
from sshnn_components.io import read_scan
from sshnn_components.io.acquisition_metadata import read_dicom_metadata
from tests.exports import NOISE_EXPORT, assert_contains_cines, create_noise, find_scans, save_frames
from tests.heart_masks import get_codes
from tests.saving import create_dataset, save_enhanced_dicom

CINE = create_noise(4, (20, 24, 6, 12))
INTERVAL_MS = 60


def create_frames(frame_counts, per_slice=False, cine=CINE, **attributes):
    """Slice `index` has the first `frame_counts[index]` phases of `cine`, INTERVAL_MS apart."""
    frames = NOISE_EXPORT.create_frames(1, cine=cine, **attributes)
    for frame in frames:
        frame["TriggerTime"] = attributes.get("TriggerTime", INTERVAL_MS * frame["phase_index"])
        if per_slice:
            frame |= {"SeriesNumber": 1 + frame["slice_index"], "SeriesInstanceUID": f"1.2.{frame['slice_index']}"}
    return [frame for frame in frames if frame["phase_index"] < frame_counts[frame["slice_index"]]]


@pytest.mark.parametrize("per_slice", [False, True])
@pytest.mark.parametrize(
    ("frame_counts", "expected_codes"),
    [
        ([12, 11, 12, 11, 12, 12], []),
        ([12, 8, 12, 8, 12, 8], ["phases_truncated"]),
        ([8, 8, 12, 8, 9, 8], ["phases_truncated"]),
    ],
)
def test_prospectively_gated_slices_are_aligned_by_trigger_time(tmp_path, per_slice, frame_counts, expected_codes):
    frames = create_frames(frame_counts, per_slice)
    save_frames(tmp_path, [frame | {"CardiacNumberOfImages": frame_counts[frame["slice_index"]]} for frame in frames])
    (record,) = assert_contains_cines(tmp_path, CINE[..., : min(frame_counts)])
    assert get_codes(record.flags) == expected_codes
    assert read_scan(record.source).metadata["frame_ms"] == INTERVAL_MS


def test_a_slice_with_another_interval_and_coverage_is_sampled_at_the_common_trigger_times(tmp_path):
    fine_frames = NOISE_EXPORT.create_frames(2, [5], CINE[..., :8].repeat(2, axis=3))
    fine_frames = [frame | {"TriggerTime": INTERVAL_MS / 2 * frame["phase_index"]} for frame in fine_frames[:-1]]
    save_frames(tmp_path, create_frames([12] * 5 + [0]), fine_frames)
    assert_contains_cines(tmp_path, CINE[..., :8])


def test_missing_last_phases_are_flagged_if_the_header_states_more(tmp_path):
    save_frames(tmp_path, create_frames([12, 12, 11, 12, 12, 12], CardiacNumberOfImages=12))
    (record,) = assert_contains_cines(tmp_path, CINE[..., :11])
    assert [(flag.code, flag.parameters["slice_number"]) for flag in record.flags] == [("missing_phases", 3)]


@pytest.mark.parametrize("per_slice", [False, True])
@pytest.mark.parametrize("missing_phases", [[0], [5], range(4, 12)])
def test_a_slice_with_a_gap_or_without_systole_is_refused(tmp_path, per_slice, missing_phases):
    frames = create_frames([12] * 6, per_slice)
    save_frames(
        tmp_path, [frame for frame in frames if frame["slice_index"] != 2 or frame["phase_index"] not in missing_phases]
    )
    with pytest.raises(InputError, match="files are missing"):
        read_scan(find_scans(tmp_path)[0].source)


@pytest.mark.parametrize("jitter_ms", [0, 5])
@pytest.mark.parametrize("first_phase", [0, 7])
def test_one_complete_beat_of_a_real_time_cine_is_used(tmp_path, jitter_ms, first_phase):
    """The acquisition may start within a beat, and ends within one."""
    partial_beat = create_noise(5, CINE.shape)
    beats = [partial_beat[..., first_phase:][..., : 12 * bool(first_phase)], CINE, partial_beat[..., :6]]
    frames = NOISE_EXPORT.create_frames(1, cine=np.concatenate(beats, axis=3))
    for frame in frames:
        beat_index, phase_index = divmod(frame["phase_index"] + first_phase, 12)
        frame["TriggerTime"] = INTERVAL_MS * phase_index + jitter_ms * beat_index
    save_frames(tmp_path, frames)
    (record,) = assert_contains_cines(tmp_path, CINE)
    assert (record.flags, len(record.skipped_series)) == ((), 1)


def test_trigger_times_that_span_several_beats_are_cut_at_the_rr_interval(tmp_path):
    save_frames(tmp_path, create_frames([24] * 6, cine=np.concatenate([CINE, CINE + 1], axis=3), NominalInterval=720))
    assert_contains_cines(tmp_path, CINE)


def create_beating_cine(phase_offsets):
    """Two beats of 12 phases of a disc whose radius changes. Each slice starts at its own offset."""
    radii = 9 - 4 * np.sin(np.pi * (np.add.outer(phase_offsets, np.arange(24)) % 12) / 12) ** 2
    distances = np.hypot(*np.mgrid[-10:10, -12:12])
    return (500 * (distances[..., None, None] < radii) + create_noise(6, (20, 24, 6, 24)) // 20).astype(np.int16)


@pytest.mark.parametrize("attributes", [{"TriggerTime": None}, {"TriggerTime": 0, "NominalInterval": 720}, {}])
@pytest.mark.parametrize(("phase_offsets", "expected_codes"), [([0] * 6, []), ([0, 5, 9, 2, 7, 11], ["ungated_cine"])])
def test_slices_that_are_not_synchronised_are_flagged(tmp_path, attributes, phase_offsets, expected_codes):
    save_frames(tmp_path, create_frames([24] * 6, cine=create_beating_cine(phase_offsets), **attributes))
    assert get_codes(find_scans(tmp_path)[0].flags) == expected_codes


def test_a_cine_with_no_evidence_of_gating_is_flagged(tmp_path):
    save_frames(tmp_path, create_frames([12] * 6, TriggerTime=None))
    assert get_codes(assert_contains_cines(tmp_path, CINE)[0].flags) == ["ungated_cine"]


def test_temporal_positions_order_a_cine_whose_trigger_times_are_zero(tmp_path):
    frames = create_frames([12] * 6, TriggerTime=0)
    save_frames(
        tmp_path,
        [
            f | {"TemporalPositionIdentifier": f["phase_index"] + 1, "InstanceNumber": 99 - f["phase_index"]}
            for f in frames
        ],
    )
    assert assert_contains_cines(tmp_path, CINE)[0].flags == ()


def test_an_enhanced_files_rr_interval_gives_the_heart_rate(tmp_path):
    save_enhanced_dicom(path := tmp_path / "cine.dcm", CINE, NOISE_EXPORT.spacing)
    header = pydicom.dcmread(path)
    for groups in header.PerFrameFunctionalGroupsSequence:
        groups.CardiacSynchronizationSequence[0].RRIntervalTimeNominal = 800.0
    header.save_as(path)
    assert read_scan(find_scans(tmp_path)[0].source).metadata == {"frame_ms": 35, "heart_rate_bpm": 75}


@pytest.mark.parametrize("attributes", [{"FrameTime": 20}, {"FrameTimeVector": [0, 18, 22, 20]}])
def test_frame_time_or_its_vector_gives_the_frame_interval(attributes):
    assert read_dicom_metadata(create_dataset(**attributes)) == {"frame_ms": 20}
