"""The files of published data sets, loose or in archives."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from cifar10_estimator.data.photos.images import files_under, is_hidden, is_image
from cifar10_estimator.errors import UserError, first_line

ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip", ".tar.bz2", ".tar.xz")


def refuse_archives(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.name.lower().endswith((*ARCHIVES, ".rar", ".7z")) and path.is_file():
            raise UserError(f"{path} is an archive, and images are read from folders; unpack it, and give that folder.")


def _archive_members(path: Path, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
    """Reads members straight into memory: nothing is unpacked, so their paths cannot matter."""

    kinds: list[bool] = []

    def is_wanted(member: str) -> bool:
        name = PurePosixPath(member).name
        kinds.append(is_image(name))
        return bool(wanted(name)) and not is_hidden(name)

    try:
        if tarfile.is_tarfile(path) or not zipfile.is_zipfile(path):
            with tarfile.open(path) as tar:
                for member in tar:
                    if member.isfile() and is_wanted(member.name) and (file := tar.extractfile(member)):
                        yield member.name, file.read()
        else:
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if not entry.is_dir() and is_wanted(entry.filename):
                        yield entry.filename, archive.read(entry)
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a whole tar or zip archive ({first_line(error)}); get it again.") from None
    if sum(kinds) > len(kinds) / 2:
        refuse_archives([path])


def read_files(source: Path, wanted: Callable[[str], object]) -> dict[str, bytes]:
    """The wanted files by base name, from a folder, an archive, or archives in a folder, at any depth."""
    if not source.exists():
        raise UserError(f"{source} does not exist; give --source an archive or a folder.")
    paths = list(files_under(source)) if source.is_dir() else [source]
    loose = [path for path in paths if wanted(path.name)]
    found = [(str(path), path.read_bytes()) for path in loose]
    for path in paths:
        if not found and (path == source or path.name.lower().endswith(ARCHIVES)):
            found = list(_archive_members(path, wanted))
    contents: dict[str, bytes] = {}
    for place, content in found:
        if contents.setdefault(PurePosixPath(place).name, content) != content:
            raise UserError(f"{source} holds two different files named like {place}; point --source at one set.")
    return contents
