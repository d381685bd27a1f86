"""A pydicom decoding plug-in for the JPEG family, on imagecodecs (BSD licence).

pydicom's built-in plug-ins for JPEG Lossless and 12-bit JPEG need pylibjpeg-libjpeg (GPL), or GDCM, which covers only
the first. The module-level names are pydicom's plug-in interface.
"""

from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

_PLUGIN_NAME = "sshnn_imagecodecs"
_JPEG_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)

DECODER_DEPENDENCIES = dict.fromkeys(
    (*_JPEG_SYNTAXES, *uid.JPEGLSTransferSyntaxes, uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless,
     uid.HTJ2KLosslessRPCL, uid.HTJ2K),
    ("imagecodecs",),
)  # fmt: skip


def is_available(transfer_syntax: str) -> bool:
    """Return whether this plug-in decodes `transfer_syntax`."""
    return transfer_syntax in DECODER_DEPENDENCIES


def get_plugin_name(transfer_syntax: str) -> str:
    """Return pydicom's `decoding_plugin` argument for `transfer_syntax`. An empty name lets pydicom choose."""
    return _PLUGIN_NAME if is_available(transfer_syntax) else ""


def decode_frame(encoded_frame: bytes, runner: DecodeRunner) -> bytearray:
    """Return the samples of `encoded_frame`, and update `runner` with their layout."""
    import imagecodecs  # slow to import, and uncompressed files do not need it

    if runner.transfer_syntax in _JPEG_SYNTAXES:
        # Equal colour spaces disable libjpeg's conversion. pydicom converts by PhotometricInterpretation.
        colour_space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(encoded_frame, colorspace=colour_space, outcolorspace=colour_space)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(encoded_frame)
    else:
        samples = imagecodecs.jpeg2k_decode(encoded_frame)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # OpenJPEG has inverted the transform
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(samples.shape[-1] != runner.samples_per_pixel))
    return bytearray(samples.tobytes())  # pydicom corrects signs in place, so the buffer must be writable


for _transfer_syntax in DECODER_DEPENDENCIES:
    get_decoder(_transfer_syntax).add_plugin(_PLUGIN_NAME, (__name__, decode_frame.__name__))
