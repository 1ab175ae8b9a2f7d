"""Write files atomically, and never replace or delete one that udasd did not write."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryFile

from pipeline.errors import InputError

MANIFEST_NAME = ".udasd-outputs.json"


def compute_file_digest(path: Path) -> str:
    """Return a short hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def compute_digest(content: bytes) -> str:
    """Return the hash that compute_file_digest gives for a file with this content."""
    return hashlib.sha256(content).hexdigest()[:16]


def encode_content(content: str | bytes) -> bytes:
    """Return content as bytes. Text becomes UTF-8."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def sanitise_file_name(text: str) -> str:
    """Return a file name that is valid on any system, and cannot leave its directory."""
    return re.sub(r"[^\w-]+", "_", text).encode()[-150:].decode(errors="ignore")


def check_writable(directory: Path) -> None:
    """Raise InputError before any work is done, if directory cannot be written."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"{directory}: cannot write there ({error.strerror})") from None


def write_atomically(path: Path, content: str | bytes, replace: bool = True) -> None:
    """Write a temporary file and rename it, so that a kill or a full disk damages nothing.

    Without replace, an existing path raises FileExistsError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(encode_content(content))
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            path.touch(exist_ok=False)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_new_file(path: Path, content: bytes) -> Path:
    """Write to path, or to the first free name with a number appended. Return the path used."""
    candidate = path
    number = 1
    while True:
        try:
            write_atomically(candidate, content, replace=False)
            return candidate
        except FileExistsError:
            number += 1
            candidate = path.with_stem(f"{path.stem}_{number}")


class OutputDirectory:
    """A directory with a manifest of the files that udasd wrote there, and their digests."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path = path
        self.digests: dict[str, list[str]] = {}
        manifest_path = path / MANIFEST_NAME
        try:
            if manifest_path.exists():
                self.digests = dict(json.loads(manifest_path.read_bytes())["udasd_outputs"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{manifest_path}: not a udasd manifest; move it") from None

    def is_owned(self, name: str) -> bool:
        """Return whether the named file is inside the directory, exactly as udasd wrote it."""
        path = self.path / name
        if not path.is_file() or not path.resolve().is_relative_to(self.path.resolve()):
            return False
        return compute_file_digest(path) in self.digests.get(name, [])

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise InputError if writing any of the named files would destroy a user's file."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.is_owned(name):
                raise InputError(
                    f"{self.path / name}: this version of udasd did not write it, or it was"
                    " edited since; move it, or choose another --out"
                )

    def save_manifest(self, digests: dict[str, list[str]]) -> None:
        """Record the digests that each file may have."""
        write_atomically(self.path / MANIFEST_NAME, json.dumps({"udasd_outputs": digests}))
        self.digests = digests

    def replace_outputs(
        self, files: Mapping[str, str | bytes], prune: tuple[str, ...] = ()
    ) -> None:
        """Write files, by relative name. Delete earlier outputs whose names start as in prune."""
        self.check_replaceable(files)
        contents = {name: encode_content(content) for name, content in files.items()}
        new_digests = {name: [compute_digest(content)] for name, content in contents.items()}
        # Until every file is written, each may hold its old or its new content.
        merged = {name: self.digests.get(name, []) + new_digests[name] for name in new_digests}
        self.save_manifest(self.digests | merged)
        for name, content in contents.items():
            write_atomically(self.path / name, content)
        stale_names = {name for name in self.digests if name.startswith(prune)} - files.keys()
        for name in stale_names:
            if self.is_owned(name):
                (self.path / name).unlink()
        kept_digests = {name: self.digests[name] for name in self.digests.keys() - stale_names}
        self.save_manifest(dict(sorted((kept_digests | new_digests).items())))
