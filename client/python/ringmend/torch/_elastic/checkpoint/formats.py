"""Opens a checkpoint of any format."""

import json

import ringmend
from ringmend.torch._elastic.checkpoint.checksums import DamageError, is_sealed
from ringmend.torch._elastic.checkpoint.folders import INDEX, Folder
from ringmend.torch._elastic.checkpoint.format1 import Format1Source
from ringmend.torch._elastic.checkpoint.source import CheckpointSource
from ringmend.torch._elastic.checkpoint.storage import Storage

VERSION = 2


def open_checkpoint(storage: Storage, folder: Folder) -> CheckpointSource | None:
    """None if it is unfinished. It reads only the index, and raises DamageError for that."""
    try:
        if INDEX not in folder.sizes:
            raise DamageError(f"{INDEX} is missing")
        return _open(storage, folder, storage.read(f"{folder.name}/{INDEX}"))
    except DamageError:
        if folder.markers:
            return None
        raise


def is_unfinished(storage: Storage, folder: Folder) -> bool:
    return bool(folder.markers) and open_checkpoint(storage, folder) is None


def _open(storage: Storage, folder: Folder, data: bytes) -> CheckpointSource:
    if is_sealed(data):
        index = json.loads(data)
        if index["version"] != VERSION:
            raise ringmend.Error(
                f"the checkpoint {storage.describe(folder.name)} has format {index['version']}, "
                f"but this release reads only formats 1 to {VERSION}"
            )
        return CheckpointSource(storage, folder, index)
    try:
        index = json.loads(data)
        if index["version"] != 1 or "files" in index:
            raise DamageError(
                f"{INDEX} says that it has format {index['version']}, but has a wrong checksum"
            )
        return Format1Source(storage, folder, index)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise DamageError(f"{INDEX} cannot be read: {type(error).__name__}: {error}") from error
