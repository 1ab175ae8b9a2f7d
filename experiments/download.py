"""Download a DCASE development set: resume, verify and unpack it."""

import http.client
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pipeline import VERSION
from pipeline.console import Progress, log_message
from pipeline.errors import InputError

USER_AGENT = f"udasd/{VERSION} (anomalous sound detection; reproduction script)"
MAX_ATTEMPTS = 6
MAX_RETRY_SECONDS = 600
MAX_UNPACKED_BYTES = 20 * 10**9  # for one type; the largest is a tenth of this


class Dataset(NamedTuple):
    """Where a data set is published."""

    url: str  # with {} for the machine type
    types: tuple[str, ...]


DATASETS = {
    2022: Dataset(
        "https://zenodo.org/record/6355122/files/dev_{}.zip",
        ("bearing", "fan", "gearbox", "slider", "ToyCar", "ToyTrain", "valve"),
    ),
    # The autoencoders' paper uses these four of the six types.
    2020: Dataset(
        "https://zenodo.org/record/3678171/files/dev_data_{}.zip",
        ("fan", "pump", "slider", "valve"),
    ),
}


def fetch_file(url: str, path: Path, resume: bool) -> None:
    """Download url to path. With resume, ask only for what path lacks."""
    offset = path.stat().st_size if resume and path.exists() else 0
    headers = {"User-Agent": USER_AGENT}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        expected_size = int(response.headers.get("Content-Length", 0))
        received_size = 0
        progress = Progress(f"{url}, bytes", expected_size, quiet=True)
        with path.open("ab" if response.status == 206 else "wb") as file:
            while block := response.read(2**20):
                received_size += file.write(block)
                progress.update(received_size)
    if received_size < expected_size:
        raise ConnectionError("the connection dropped")


def is_intact_archive(path: Path) -> bool:
    """Return whether path is a complete zip file whose CRCs all pass."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path}: it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError):
        return False


def get_retry_seconds(error: Exception, attempt: int) -> float:
    """Return how long to wait after error: the server's Retry-After, or else a backoff."""
    value = error.headers.get("Retry-After") if isinstance(error, urllib.error.HTTPError) else None
    try:
        seconds = int(value) if value and value.isdigit() else None
        if seconds is None:
            return max(parsedate_to_datetime(value or "").timestamp() - time.time(), 0)
        return seconds
    except ValueError:
        return 2.0 * attempt


def download_archive(url: str, archive_path: Path) -> None:
    """Download url to archive_path, which appears only when it is complete and intact."""
    partial_path = archive_path.with_name(f".{archive_path.name}.partial")
    resume = True
    failure_count = 0
    while not is_intact_archive(partial_path):
        size = partial_path.stat().st_size if partial_path.exists() else 0
        try:
            fetch_file(url, partial_path, resume)
            if is_intact_archive(partial_path):
                break
            partial_path.unlink()
            raise ConnectionError("the archive arrived damaged")
        except (OSError, http.client.HTTPException) as error:
            # A server that refuses a Range request answers 403 or 416, so start from zero.
            resume = getattr(error, "code", None) not in (400, 403, 416)
            has_progressed = partial_path.exists() and partial_path.stat().st_size > size + 2**20
            failure_count += not has_progressed
            seconds = get_retry_seconds(error, failure_count)
            if failure_count == MAX_ATTEMPTS or seconds > MAX_RETRY_SECONDS:
                raise InputError(
                    f"{url}: {error}; download it yourself, save it as {archive_path}, and run"
                    " this command again"
                ) from None
            log_message(f"{url}: {error}; trying again in {seconds:.0f} s")
            time.sleep(seconds)
    partial_path.replace(archive_path)


def unpack_archive(archive_path: Path, target: Path) -> None:
    """Unpack a machine type's directory to target, which appears only when it is complete."""
    with TemporaryDirectory(prefix=".unpacking-", dir=target.parent) as staging:
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(
                staging
            )  # this drops any ".." or root from names, and makes no links
        unpacked = Path(staging, target.name)
        for split in ("train", "test"):
            if not any(unpacked.glob(f"{split}/*.wav")):
                raise InputError(f"{archive_path}: it has no clips in {target.name}/{split}")
        unpacked.rename(target)


def download_types(dataset: Dataset, types: Sequence[str], directory: Path) -> None:
    """Put each of types that is not yet in directory there. The archives are kept."""
    directory.mkdir(parents=True, exist_ok=True)
    for machine_type in types:
        if (directory / machine_type).exists():
            continue
        url = dataset.url.format(machine_type)
        archive_path = directory / url.rpartition("/")[2]
        if not archive_path.exists():
            log_message(f"downloading {url}")
            download_archive(url, archive_path)
        elif not is_intact_archive(archive_path):
            raise InputError(f"{archive_path}: damaged or incomplete; delete it, and run again")
        unpack_archive(archive_path, directory / machine_type)
