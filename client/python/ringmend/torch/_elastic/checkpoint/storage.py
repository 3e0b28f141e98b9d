"""Files under one directory, which is a local folder or an fsspec URL.

It uses only what object stores and their mounts allow: a file is written once, from start to end,
and no folder is renamed.
"""

import contextlib
import errno
import io
import os
import re
import shutil
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

_MIB = 1 << 20
_WRITEBACK_BYTES = 16 * _MIB
# S3 takes at most 10,000 parts for one object.
_LEAST_PART_BYTES, _MOST_PARTS = 32 * _MIB, 8000


class _EagerFile(io.FileIO):
    """Has the disk work while more is being written, and not only when the file is synced."""

    _advised = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        if (end := self.tell()) - self._advised >= _WRITEBACK_BYTES:
            # For pages that are not on the disk yet, this advice only starts writing them.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.fileno(), self._advised, 0, os.POSIX_FADV_DONTNEED)
            self._advised = end
        return count


class Storage:
    """Names are relative to the directory. Every failure is an OSError."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.label = re.sub(r"://[^/@]*@", "://", url)  # Without a password.
        self._fs: Any
        if url.startswith("/"):
            self._fs, self._root = LocalFileSystem(), url
        else:
            # A listing from the cache would lack what other ranks and jobs have written.
            options = {"use_listings_cache": False, "skip_instance_cache": True}
            try:
                self._fs, self._root = fsspec.url_to_fs(url, **options)
            except (ImportError, ValueError) as error:
                raise ValueError(
                    f"directory is {self.label}, which fsspec cannot open: {error}"
                ) from None
        self.is_local = isinstance(self._fs, LocalFileSystem)

    def describe(self, name: str) -> str:
        return f"{self.label}/{name}"

    def is_lasting(self, error: OSError) -> bool:
        """Whether waiting is unlikely to help, as it does while a server is down."""
        return self.is_local or isinstance(error, PermissionError | FileNotFoundError)

    def is_link(self, name: str) -> bool:
        return self.is_local and os.path.islink(self._path(name))

    def make_folder(self, name: str) -> None:
        """An object store has no folders, and fsspec would try to create the bucket."""
        if self.is_local:
            os.makedirs(self._path(name), exist_ok=True)

    def list(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file in it, and None for each folder. It is empty if there is none."""
        if self.is_local:  # fsspec would fail on a link that leads nowhere.
            return _list_local(self._path(folder))
        try:
            with _as_os_error():
                entries = self._fs.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        prefix = self._path(folder).rstrip("/") + "/"
        return {
            name: None if entry["type"] == "directory" else entry["size"]
            for entry in entries
            if (name := entry["name"].removeprefix(prefix).rstrip("/")) and "/" not in name
        }

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with _as_os_error():
            data: bytes = self._fs.cat_file(self._path(name), start=start, end=end)
        return data

    def create(self, name: str, data: bytes) -> None:
        """Raises FileExistsError if another has made the file, even at the same time."""
        try:
            with self._open(name, "xb", len(data)) as file:
                file.write(data)
            self.sync(name)
        except OSError as error:
            # Stores differ in their error for a failed condition. And a request that was sent
            # again, because its answer was lost, finds its own file.
            if self.is_local:
                raise
            try:
                stored = self.read(name)
            except FileNotFoundError:
                raise error from None
            if stored != data:
                raise FileExistsError(errno.EEXIST, "File exists", self.describe(name)) from error

    def open_new(self, name: str, size: int) -> contextlib.AbstractContextManager[IO[bytes]]:
        """For a name that no other writer uses, and about `size` bytes. Call `sync` afterwards."""
        return self._open(name, "wb", size)

    @contextlib.contextmanager
    def _open(self, name: str, mode: str, size: int) -> Iterator[IO[bytes]]:
        if self.is_local:
            with io.BufferedWriter(_EagerFile(self._path(name), mode)) as file:
                yield file
            return
        part_bytes = max(_LEAST_PART_BYTES, size // _MOST_PARTS // _MIB * _MIB + _MIB)
        with _as_os_error():
            upload = self._fs.open(self._path(name), mode, block_size=part_bytes)
            try:
                yield upload
                upload.close()
            except BaseException:
                with contextlib.suppress(Exception):
                    upload.closed = True  # Or the garbage collector would complete the upload.
                    upload.discard()
                raise

    def sync(self, name: str) -> None:
        """Makes a file outlast a power cut."""
        if self.is_local:
            descriptor = os.open(self._path(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def sync_folder(self, name: str) -> None:
        with contextlib.suppress(OSError):  # Some network file systems cannot.
            self.sync(name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._fs.rm_file(self._path(name))

    def remove_empty_folder(self, name: str) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(self._path(name))

    def move(self, name: str, target: str) -> None:
        if self.is_local:
            shutil.move(self._path(name), self._path(target))  # It copies where it cannot rename.
            return
        with _as_os_error():
            self._fs.cp_file(self._path(name), self._path(target))
        self.remove(name)

    def abort_uploads(self, folder: str, names: re.Pattern[str]) -> None:
        """S3 keeps, and charges for, the parts that a killed writer has sent."""
        if not hasattr(self._fs, "call_s3"):
            return
        bucket, prefix, _ = self._fs.split_path(self._path(folder))
        prefix += "/"

        def uploads(start: str) -> Any:
            listed = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=start)
            return listed.get("Uploads", [])

        with contextlib.suppress(OSError), _as_os_error():  # It takes a permission of its own.
            # MinIO takes only a whole key for a prefix, and S3 lists at most 1,000 uploads at once.
            for each in uploads(prefix) or uploads(""):
                key = each["Key"]
                if key.startswith(prefix) and names.fullmatch(key.removeprefix(prefix)):
                    upload = {"Bucket": bucket, "Key": key, "UploadId": each["UploadId"]}
                    self._fs.call_s3("abort_multipart_upload", **upload)

    def free_bytes(self) -> int | None:
        """None for an object store, and for a mount that tells no size."""
        usage = shutil.disk_usage(self._root) if self.is_local else None
        return usage.free if usage and usage.total else None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root


def _list_local(path: str) -> dict[str, int | None]:
    sizes: dict[str, int | None] = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                sizes[entry.name] = None if entry.is_dir() else entry.stat().st_size
    return sizes


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """The client of each store has exceptions of its own."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        kind = PermissionError if "Credentials" in type(error).__name__ else OSError
        raise kind(f"{type(error).__name__}: {error}") from error
