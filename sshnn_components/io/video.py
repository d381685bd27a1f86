"""Decoding videos and still images with FFmpeg."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from sshnn_components.errors import InputError
from sshnn_components.io.scan import check_size

#: FFmpeg detects the format by content, and a playlist with a video's suffix could make it open other files.
_OPEN_OPTIONS = {"format_whitelist": "avi,mov,matroska,mpegts,mpeg,mpegvideo,h264,hevc,png_pipe,jpeg_pipe,image2"}
_MIN_COMPLETE_FRACTION = 0.9  # recorders drop a few frames


def decode_image(stream: BinaryIO) -> Iterator[np.ndarray]:
    """Yield each coded frame of `stream` as (rows, columns, 3) RGB."""
    with _open_container(stream) as container:
        video = container.streams.video[0]
        check_size((video.width or 1, video.height or 1))
        for frame in container.decode(video):
            yield frame.to_ndarray(format="rgb24")


def decode_video(stream: BinaryIO) -> Iterator[np.ndarray]:
    """Yield the frames that a player shows, as (rows, columns, 3) RGB. Raises if `stream` is truncated.

    An MP4's edit list is applied, and an AVI's empty chunks repeat the previous frame.
    """
    repeat_counts, decoded_count = _read_repeat_counts(stream), 0
    for decoded_count, frame in enumerate(decode_image(stream), 1):
        yield from [frame] * (repeat_counts[decoded_count - 1] if decoded_count <= len(repeat_counts) else 1)
    check_frame_count(decoded_count, len(repeat_counts))


def check_frame_count(frame_count: int, expected_count: int) -> None:
    """Raise if `frame_count` is well below `expected_count`."""
    if frame_count < _MIN_COMPLETE_FRACTION * expected_count:
        raise InputError(f"it is truncated: it has {frame_count} of its {expected_count} frames")


def _open_container(stream: BinaryIO) -> Any:
    import av  # slow to import, and most data sets don't need it

    stream.seek(0)
    return av.open(stream, "r", options=_OPEN_OPTIONS)


def _read_repeat_counts(stream: BinaryIO) -> list[int]:
    """Return the number of frame intervals for which each displayed packet is shown, without decoding any."""
    with _open_container(stream) as container:
        video, is_avi = container.streams.video[0], container.format.name == "avi"
        frame_size = video.width or 1, video.height or 1
        timestamps, end_time = list[int](), 0
        for packet in container.demux(video):
            if packet.is_corrupt:
                raise InputError(f"it is truncated or corrupt after frame {len(timestamps)}")
            if packet.size and not packet.is_discard:
                timestamps.append((packet.dts if is_avi else packet.pts) or 0)
                end_time = max(end_time, timestamps[-1] + (packet.duration or 0))
        # An AVI's header counts chunks, the empty ones included. FFmpeg shortens the duration of a truncated AVI.
        duration = video.frames if is_avi else video.duration or 0
        if "matroska" in container.format.name and len(container.streams) == 1:
            duration = (container.duration or 0) / 1e6 / video.time_base - min(timestamps, default=0)
    if not timestamps:
        raise InputError("it has no frames, and may be truncated")
    steps = np.diff(sorted(timestamps))
    frame_interval = max(float(np.median(steps)), 1) if len(steps) else 1
    covered_duration = max(end_time, max(timestamps) + frame_interval) - min(timestamps)
    check_frame_count(round(covered_duration / frame_interval), round(duration / frame_interval))
    repeat_counts = [max(round(step / frame_interval), 1) if is_avi else 1 for step in steps] + [1]
    check_size((*frame_size, sum(repeat_counts)))
    return repeat_counts
