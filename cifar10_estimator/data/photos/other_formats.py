"""Kinds of image file that are not read, and the way out of each."""

from collections.abc import Sequence
from pathlib import Path

from cifar10_estimator.errors import UserError

_DICOM = "DICOM", "dcmj2pnm +Wm +on2 of DCMTK does"
_BY_SUFFIX = {
    **dict.fromkeys((".dcm", ".dicom", ".ima"), _DICOM),
    **dict.fromkeys((".nii", ".nii.gz", ".nrrd", ".mha"), ("volume", "SimpleITK does, for each slice")),
    **dict.fromkeys((".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf"), ("raw camera", "darktable-cli does")),
    **dict.fromkeys((".jp2", ".jxl", ".svg", ".psd", ".tga"), ("JPEG 2000, JPEG XL or drawing", "ImageMagick does")),
    **dict.fromkeys((".mp4", ".mov", ".avi", ".mkv"), ("video", "ffmpeg does, for each frame")),
}
_FILES_SEEN = 3


def _is_dicom(path: Path) -> bool:
    """Scanners often give them no extension."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def refuse_other_formats(root: Path, names: Sequence[str]) -> None:
    """Call it where a folder has no images that we read."""
    found = [(name, kind) for name in names for suffix, kind in _BY_SUFFIX.items() if name.lower().endswith(suffix)]
    found += [(name, _DICOM) for name in names[-_FILES_SEEN:] if (root / name).is_file() and _is_dicom(root / name)]
    if found:
        name, (kind, tool) = found[0]
        raise UserError(
            f"{root} holds {kind} files, such as {name}, which are not read; save them as PNG files, as {tool}."
        )
