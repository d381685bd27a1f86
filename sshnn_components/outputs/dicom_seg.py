"""Masks as DICOM Segmentation objects. Unlike every other output, they contain the patient's identity."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy, deepcopy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom.datadict import keyword_for_tag
from pydicom.uid import CTImageStorage, MRImageStorage, UltrasoundImageStorage, generate_uid
from pydicom.valuerep import DA, TM, format_number_as_ds

from sshnn_components import __version__
from sshnn_components.anatomy import Anatomy
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.errors import InputError
from sshnn_components.files import write_atomically
from sshnn_components.grouping import group_by
from sshnn_components.io import Source, Stack, get_image_suffix
from sshnn_components.io.dicom_headers import read_header
from sshnn_components.io.image_frame import ImageFrame

DICOM_SEG_DIRECTORY = "dicom_seg"
#: SNOMED CT concepts, by a structure's canonical name.
_CONCEPTS = {
    "lv": "LeftVentricle",
    "rv": "RightVentricle",
    "myocardium": "LeftVentricleMyocardium",
    "la": "LeftAtrium",
    "ra": "RightAtrium",
    "aorta": "Aorta",
    "pulmonaryartery": "PulmonaryArtery",
}
#: They must be present but may be empty, and anonymisers remove them.
_TYPE_2_KEYWORDS = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"
_MULTI_FRAME_KEYWORDS = ("NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_SINGLE_FRAME_SOP_CLASSES = {"MR": MRImageStorage, "CT": CTImageStorage, "US": UltrasoundImageStorage}
_SERIES_NUMBER_OFFSET = 9000


class _SourceFrame(NamedTuple):
    header: pydicom.Dataset  # of the instance that holds it
    frame_index: int  # in that instance
    geometry: dict[str, Sequence[float]]  # Image Plane attributes by keyword; none for ultrasound


class _Instance(NamedTuple):
    """The content of one SEG instance: one frame for each position, all from one series and on one grid."""

    name_suffix: str
    source_frames: list[_SourceFrame]
    classes: np.ndarray  # (source frames, rows, columns)


def is_dicom_source(source: Source) -> bool:
    """Return whether `source` is read from DICOM files."""
    return (
        not source.is_converted
        if isinstance(source, Stack)
        else isinstance(source, Path) and not get_image_suffix(source)
    )


def write_dicom_segs(
    output_directory: Path,
    scan: ScanRecord,
    classes: np.ndarray,
    frame_indices: Collection[int],
    anatomy: Anatomy,
    is_corrected: bool,
) -> list[str]:
    """Write a scan's mask as DICOM SEG files, and return their paths relative to `output_directory`.

    Args:
        output_directory: the root of the output directory.
        scan: the record of a DICOM source.
        classes: (X, Y, Z, T) class indices.
        frame_indices: the frames to write, each as its own instance.
        anatomy: the model's structures.
        is_corrected: whether the algorithm type is SEMIAUTOMATIC instead of AUTOMATIC.
    """
    source, relative_paths = scan.source, []
    split_into_instances = _split_stack if isinstance(source, Stack) else _split_clip
    for instance in split_into_instances(source, classes, frame_indices):
        if not instance.classes.any():  # a SEG can't be empty
            continue
        try:
            segmentation = _build_segmentation(instance, anatomy, is_corrected)
        except (AttributeError, ValueError) as error:
            raise InputError(f"its mask is written, but its headers don't allow a DICOM SEG ({error})") from error
        relative_paths.append(f"{DICOM_SEG_DIRECTORY}/{scan.name}{instance.name_suffix}.dcm")
        with write_atomically(output_directory / relative_paths[-1]) as temporary_path:
            segmentation.save_as(temporary_path)
    return relative_paths


def _split_clip(path: Any, classes: np.ndarray, frame_indices: Collection[int]) -> Iterator[_Instance]:
    """Ultrasound has no patient coordinates, and highdicom then takes only one source frame per instance."""
    header = read_header(path)
    for frame_index in frame_indices:
        name_suffix = f"_frame{frame_index + 1:02}" * (classes.shape[2] > 1)
        yield _Instance(name_suffix, [_SourceFrame(header, frame_index, {})], classes[:, :, [frame_index], 0].T)


def _split_stack(stack: Any, classes: np.ndarray, phase_indices: Collection[int]) -> Iterator[_Instance]:
    get_header = cache(read_header)
    for phase_index in phase_indices:
        slices = [(stack.get_frame(index, phase_index), index) for index in range(len(stack.slices))]
        groups = group_by(slices, lambda entry: _get_grid_key(entry[0]))
        for part_number, group in enumerate(groups, 1):
            planes = [
                stack.resample_to_frame(classes[:, :, index, phase_index], frame, index).T for frame, index in group
            ]
            frames = [_SourceFrame(get_header(frame.path), frame.index, _get_geometry(frame)) for frame, _ in group]
            phase_suffix = f"_frame{phase_index + 1:02}" * (classes.shape[3] > 1)
            yield _Instance(phase_suffix + f"_part{part_number}" * (len(groups) > 1), frames, np.array(planes))


def _get_grid_key(frame: ImageFrame) -> tuple[object, ...]:
    return frame.series.uid, frame.plane.orientation, frame.plane.spacing, frame.plane.size


def _get_geometry(frame: ImageFrame) -> dict[str, Sequence[float]]:
    return {
        "ImagePositionPatient": frame.plane.position,
        "ImageOrientationPatient": frame.plane.orientation,
        "PixelSpacing": frame.plane.spacing[::-1],
        "SliceThickness": [frame.plane.thickness],
    }


def _build_proxy(frame: _SourceFrame, first_header: pydicom.Dataset) -> pydicom.Dataset:
    """Return a classic single-frame image that stands for `frame`, under a temporary SOPInstanceUID.

    highdicom references source frames correctly only for a series of such images in one frame of reference.
    `first_header` gives the attributes that they share.
    """
    proxy = pydicom.Dataset()
    for keyword in _TYPE_2_KEYWORDS.split():
        setattr(proxy, keyword, None)
    for tag in first_header.keys():  # noqa: SIM118  (iterating over a data set would parse its private elements)
        if not tag.is_private and keyword_for_tag(tag) not in _MULTI_FRAME_KEYWORDS:
            proxy.add(copy(first_header[tag]))
    proxy.file_meta = first_header.file_meta
    proxy.SOPClassUID = _SINGLE_FRAME_SOP_CLASSES.get(proxy.Modality, proxy.SOPClassUID)
    proxy.SOPInstanceUID = generate_uid()
    for keyword, values in frame.geometry.items():
        if keyword != "SliceThickness" or not proxy.get(keyword):  # the plane's thickness includes any gap
            setattr(proxy, keyword, [format_number_as_ds(float(value)) for value in values])
    for keyword, parse in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            parse(proxy.get(keyword))
        except ValueError:  # anonymisers write dates such as 00000000
            setattr(proxy, keyword, None)
    return proxy


def _restore_references(segmentation: pydicom.Dataset, frames_by_proxy_uid: dict[str, _SourceFrame]) -> None:
    """Point each reference of `segmentation` to a proxy at the source frame that it stands for."""

    def restore_reference(item: pydicom.Dataset, with_frame_number: bool = True) -> pydicom.Dataset:
        header, frame_index, _ = frames_by_proxy_uid[item.ReferencedSOPInstanceUID]
        item = deepcopy(item)  # highdicom may share one item between frames
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = header.SOPClassUID, header.SOPInstanceUID
        if with_frame_number and int(header.get("NumberOfFrames") or 1) > 1:
            item.ReferencedFrameNumber = frame_index + 1
        return item

    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        derivation = deepcopy(groups.DerivationImageSequence[0])
        derivation.SourceImageSequence = list(map(restore_reference, derivation.SourceImageSequence))
        groups.DerivationImageSequence = [derivation]
    segmentation.SourceImageSequence = list(map(restore_reference, segmentation.SourceImageSequence))
    (series,) = segmentation.ReferencedSeriesSequence
    items = (restore_reference(item, with_frame_number=False) for item in series.ReferencedInstanceSequence)
    series.ReferencedInstanceSequence = list({item.ReferencedSOPInstanceUID: item for item in items}.values())


def _build_segmentation(instance: _Instance, anatomy: Anatomy, is_corrected: bool) -> pydicom.Dataset:
    import highdicom as hd  # slow to import, and few runs need it
    from pydicom.sr.codedict import codes

    algorithm = hd.AlgorithmIdentificationSequence("sshnn", codes.DCM.ArtificialIntelligence, __version__)
    segments = [
        hd.seg.SegmentDescription(
            segment_number,
            structure.name[:64],
            codes.SCT.AnatomicalStructure,
            getattr(codes.SCT, _CONCEPTS.get(structure.canonical_name, "Tissue")),
            "SEMIAUTOMATIC" if is_corrected else "AUTOMATIC",
            algorithm,
            display_color=hd.color.CIELabColor.from_rgb(*colour),
        )
        for segment_number, (structure, colour) in enumerate(zip(anatomy.structures, anatomy.colours, strict=True), 1)
    ]
    first_header = instance.source_frames[0].header
    proxies = [_build_proxy(frame, first_header) for frame in instance.source_frames]
    segmentation = hd.seg.Segmentation(
        proxies,
        instance.classes,
        "BINARY",
        segments,
        series_instance_uid=generate_uid(),
        series_number=_SERIES_NUMBER_OFFSET + int(first_header.get("SeriesNumber") or 0),
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer="sshnn",
        manufacturer_model_name="sshnn-components",
        software_versions=__version__,
        device_serial_number="0",
        specific_character_set="ISO_IR 192",
        series_description=f"sshnn{instance.name_suffix.replace('_', ' ')}, for research",
    )
    proxy_uids = (proxy.SOPInstanceUID for proxy in proxies)
    _restore_references(segmentation, dict(zip(proxy_uids, instance.source_frames, strict=True)))
    return segmentation
