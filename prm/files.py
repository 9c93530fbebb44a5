"""Local and gs:// files, through one path library."""

import contextlib
import errno
import fcntl
import hashlib
import importlib.util
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import fsspec.config
from etils import epath

from prm.errors import UserError

PathLike = str | os.PathLike[str]
DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# gcsfs would trust a listing for ever, and so miss what other hosts and TensorStore write.
# Set on import: there is one client, and JAX's compilation cache may be the first to make it.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def make_path(path: PathLike) -> epath.Path:
    """An absolute path, which Orbax needs."""
    if not is_remote(path):
        return epath.Path(Path(os.path.expanduser(path)).absolute())
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{path}: buckets need the gcs extra; run: pip install -e '.[gcs]'")
    return epath.Path(path)


def check_writable(path: PathLike) -> None:
    """A rename would replace a write-protected file, so its mode is checked."""
    target = Path(os.path.expanduser(path))
    if target.is_file() and not target.stat().st_mode & stat.S_IWUSR:
        raise UserError(f"{path} is write-protected; name another file, or run chmod u+w")


@contextlib.contextmanager
def open_atomically(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file that appears whole or not at all."""
    if is_remote(path):
        # An upload is atomic, but closing a failed one would publish it: spool first.
        with TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with make_path(path).open("wb") as upload:
                shutil.copyfileobj(spool, upload)
        return
    target = Path(os.path.expanduser(path))
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        with target.open("wb") as stream:
            yield stream
        return
    check_writable(target)
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno not in DISK_FULL_CODES:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    with open_atomically(path) as stream:
        stream.write(content)


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: PathLike) -> Any:
    content = make_path(path).read_bytes()
    try:
        return json.loads(content)
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from None


def is_empty(directory: PathLike, ignored_names: Sequence[str] = ()) -> bool:
    """Hidden files do not count: an interrupted write leaves one. Nor do the launcher's."""
    paths = make_path(directory).iterdir() if make_path(directory).exists() else ()
    ignored = {"compilation_cache", "launch", *ignored_names}
    return all(path.name.startswith(".") or path.name in ignored for path in paths)


def hash_file(path: PathLike) -> str:
    with make_path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]


def hash_json(value: Any) -> str:
    """A short name for a JSON value, the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def lock_directory(directory: PathLike, name: str = "") -> Iterator[None]:
    """Holds a local directory for this process until it ends. Buckets have no locks."""
    if is_remote(directory):
        yield
        return
    make_path(directory).mkdir(parents=True, exist_ok=True)
    descriptor = os.open(make_path(directory), os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"{name or directory} is in use by another run; wait, or choose another"
            ) from None
        yield
    finally:
        os.close(descriptor)
