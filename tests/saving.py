"""Writers for the formats and layouts that users' scanners and tools produce."""

from fractions import Fraction

import av
import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.uid import (
    EnhancedMRImageStorage,
    ExplicitVRLittleEndian,
    MRImageStorage,
    UltrasoundMultiFrameImageStorage,
    generate_uid,
)

LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
PATIENT_NAME, BIRTH_DATE = "Phantom^Secret", "19540321"


def save_nifti(path, array, affine, edit=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(array, affine, dtype=array.dtype)
    if edit:
        edit(image)
    nib.save(image, path)
    return path


def save_itk(path, array, spacing):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(np.ascontiguousarray(array.T), isVector=False)
    image.SetSpacing([*map(float, spacing), 1.0, 1.0][: array.ndim])
    sitk.WriteImage(image, str(path))
    return path


def save_video(path, clip, codec="mjpeg", frame_indices=None, first_timestamp=0, **container_options):
    """Save `frame_indices` of a (W, H, T) or (W, H, T, 3) `clip`, each at its own time, at 25 frames per second.

    An MP4's edit list hides the frames that a negative `first_timestamp` puts before time 0.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = clip.swapaxes(0, 2)
    with av.open(path, "w", options=container_options) as container:
        stream = container.add_stream(codec, rate=25, options={"qmax": "2", "g": "12"}, bit_rate=10**7)
        stream.width, stream.height = clip.shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        packets = []
        for index in range(len(frames)) if frame_indices is None else frame_indices:
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(frames[index]), "gray" if clip.ndim == 3 else "rgb24"
            )
            frame.pts, frame.time_base = index, Fraction(1, 25)
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            packet.pts, packet.dts = packet.pts + first_timestamp, packet.dts + first_timestamp
            container.mux(packet)
    return path


def create_dataset(**attributes):
    header = pydicom.Dataset()
    header.update(attributes)
    return header


def save_dicom(path, pixels, photometric="MONOCHROME2", **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = create_dataset(
        **{"PatientName": PATIENT_NAME, "PatientBirthDate": BIRTH_DATE, "StudyInstanceUID": "1.2.3"} | attributes
    )
    header.file_meta = pydicom.dataset.FileMetaDataset()
    header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    header.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    header.save_as(path, enforce_file_format=True)
    return path


def save_cine_dicom(
    directory, cine, spacing, series_number=5, per_slice=False, orientation=(1, 0, 0, 0, 1, 0), description="cine"
):
    """Save an (X, Y, Z, T) `cine` as files in a shuffled order, with a slice thickness that is not the spacing."""
    normal, uid = np.cross(orientation[:3], orientation[3:]), generate_uid()
    order = np.random.default_rng(series_number).permutation(cine.shape[2] * cine.shape[3]).reshape(cine.shape[2:])
    for (slice_index, phase), instance_number in np.ndenumerate(order):
        save_dicom(
            directory
            / (f"slice{order[slice_index, 0]}" if per_slice else "")
            / f"IM{series_number}_{instance_number:04}",
            cine[:, :, slice_index, phase].T.astype(np.int16),
            SOPClassUID=MRImageStorage,
            Modality="MR",
            SeriesInstanceUID=f"{uid[:50].rstrip('.')}.{slice_index}" if per_slice else uid,
            SeriesNumber=series_number + slice_index * per_slice,
            SeriesDescription=description,
            InstanceNumber=int(instance_number),
            TriggerTime=35 * phase,
            ImageOrientationPatient=list(orientation),
            ImagePositionPatient=(normal * slice_index * spacing[2]).round(4).tolist(),
            PixelSpacing=[round(float(size), 8) for size in spacing[1::-1]],
            SliceThickness=6,
        )


def save_enhanced_dicom(path, cine, spacing, slice_indices=None):
    indices = [index for index in np.ndindex(cine.shape[2:]) if slice_indices is None or index[0] in slice_indices][
        ::-1
    ]
    frames = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=[0, 0, slice_index * float(spacing[2])])],
            CardiacSynchronizationSequence=[create_dataset(NominalCardiacTriggerDelayTime=35.0 * phase)],
        )
        for slice_index, phase in indices
    ]
    shared = create_dataset(
        PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[create_dataset(PixelSpacing=[round(float(size), 8) for size in spacing[1::-1]])],
    )
    save_dicom(
        path,
        np.stack([cine[:, :, slice_index, phase].T for slice_index, phase in indices]).astype(np.int16),
        SOPClassUID=EnhancedMRImageStorage,
        Modality="MR",
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=5,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    )


MARGIN = 40


def save_ultrasound(path, clip, spacing=None, colour=False, margin=MARGIN, **attributes):
    """Save a (W, H, T) `clip` on a larger screen, with a bright banner and text burned in around it."""
    screen = np.pad(clip.T, ((0, 0), (margin, margin), (margin, margin))).astype(np.uint8)
    if margin:
        screen[:, :14] = 255
        screen[:, margin + 2 : margin + 9, margin : margin + 24 : 3] = 255
    defaults = {"StudyInstanceUID": generate_uid()}
    if spacing:
        region = create_dataset(
            RegionSpatialFormat=1,
            RegionDataType=1,
            RegionLocationMinX0=margin,
            RegionLocationMinY0=margin,
            RegionLocationMaxX1=margin + clip.shape[0] - 1,
            RegionLocationMaxY1=margin + clip.shape[1] - 1,
            PhysicalUnitsXDirection=3,
            PhysicalUnitsYDirection=3,
            PhysicalDeltaX=spacing / 10,
            PhysicalDeltaY=spacing / 10,
        )
        defaults["SequenceOfUltrasoundRegions"] = [create_dataset(RegionSpatialFormat=4, RegionDataType=10), region]
    pixels = screen[..., None].repeat(3, axis=-1) if colour else screen
    photometric = "RGB" if colour else "MONOCHROME2"
    return save_dicom(
        path, pixels, photometric, SOPClassUID=UltrasoundMultiFrameImageStorage, Modality="US", **defaults | attributes
    )


def save_all_variants(directory, cine, spacing):
    """Save an (X, Y, Z, T) cine's first frame, or all of it, in each format and header variant.

    Returns, for each mask's name, the minimum Dice with the clean mask, and a function to the clean file's axis order.
    """
    volume, affine = cine[..., 0].astype(np.int16), LPS @ np.diag([*spacing, 1])
    variants = {}

    def save_variant(
        name, array=volume, stored_affine=affine, edit=None, min_dice=1.0, restore_axes=None, suffix=".nii.gz"
    ):
        save_nifti(directory / f"{name}{suffix}", array, stored_affine, edit)
        variants[name] = (min_dice, restore_axes or (lambda mask: mask))

    def set_unit_sform(image, qform_code):
        image.set_qform(affine, qform_code)
        image.set_sform(LPS, 2)
        image.header["pixdim"][1:4] = spacing
        image.update_header = lambda: None

    save_variant("clean")
    save_variant("true spacing in pixdim", edit=lambda image: set_unit_sform(image, 0))
    save_variant("true spacing in qform", edit=lambda image: set_unit_sform(image, 1))
    save_variant("qform only", edit=lambda image: (image.set_qform(affine, 1), image.set_sform(None, 0)))
    for name, order in {"flipped": [[0, -1], [1, 1], [2, -1]], "permuted": [[2, 1], [1, -1], [0, 1]]}.items():
        inverse = nib.orientations.ornt_transform(order, [[0, 1], [1, 1], [2, 1]])
        reoriented_affine = affine @ nib.orientations.inv_ornt_aff(np.array(order), volume.shape)
        save_variant(
            name,
            nib.apply_orientation(volume, order),
            reoriented_affine,
            restore_axes=lambda m, inverse=inverse: nib.apply_orientation(m, inverse),
        )
    for name, angles in {"rotated": (np.pi / 2, 0, 0), "oblique": (0.6, -0.9, 0.5)}.items():
        save_variant(
            name,
            stored_affine=nib.affines.from_matvec(nib.eulerangles.euler2mat(*angles), [9, -20, 4]) @ affine,
            min_dice=0.95,
        )
    save_variant("sheared", stored_affine=np.array([[1, 0, 0.2, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]) @ affine)

    save_variant(
        "slope", volume * np.int16(2) - np.int16(50), edit=lambda i: i.header.set_slope_inter(0.5, 25), min_dice=0.99
    )
    save_variant("float", volume.astype(np.float64))
    save_variant("uint8", (255 * (volume / volume.max())).round().astype(np.uint8), min_dice=0.95)
    save_variant("times 1000", volume * np.float32(1000), min_dice=0.99)
    save_variant("offset", volume - np.float32(3000), min_dice=0.99)
    corrupted = volume.astype(np.float32)
    corrupted[4, 4, 0] = 1e9
    save_variant("bright voxel", corrupted, min_dice=0.99)
    corrupted = volume.astype(np.float32)
    corrupted[::23, ::19, 1] = np.nan
    save_variant("some NaN", corrupted, min_dice=0.95)
    for unit, scale in (("meter", 1e-3), ("micron", 1e3)):
        save_variant(
            unit, stored_affine=np.diag([scale] * 3 + [1]) @ affine, edit=lambda i, u=unit: i.header.set_xyzt_units(u)
        )

    save_variant("plain", suffix=".nii")
    save_variant("UPPERCASE", suffix=".NII.GZ")
    save_variant("étude [2024]/a.b c")
    for suffix in ("mhd", "mha", "nrrd"):
        save_itk(directory / f"é {suffix}.{suffix}", volume, spacing)
        variants[f"é {suffix}"] = variants["clean"]

    first_frame = (0.99, lambda mask: mask[..., 0])
    save_variant("cine", cine, min_dice=first_frame[0], restore_axes=first_frame[1])
    save_itk(directory / "itk cine.nrrd", cine, spacing)
    save_cine_dicom(directory / "dicom", cine, spacing)
    save_cine_dicom(
        directory / "dicom",
        cine[:, :, :1],
        spacing,
        series_number=9,
        orientation=(1, 0, 0, 0, 0, 1),
        description="tf2d",
    )
    variants |= {"itk cine": first_frame, "dicom/dicom_series5": first_frame}
    return variants
