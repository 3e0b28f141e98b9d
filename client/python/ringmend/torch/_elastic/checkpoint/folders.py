"""The `step-N` folders of a directory. Only Ringmend's own files in them are ever touched.

A checkpoint is complete once its index exists. While it is being written or removed, the folder has
a *marker*. So a folder that has data but neither of the two has lost its index.
"""

import contextlib
import re
import secrets
from typing import NamedTuple

from ringmend.torch._elastic.checkpoint.storage import Storage

INDEX, TORCH_INDEX = "ringmend.json", ".metadata"
FORMAT_1_VALUES = "values.distcp"
_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
_MARKER = re.compile(r"\.unfinished-[0-9a-f]{16}")
_DATA = re.compile(r"__[0-9]+_[0-9a-f]{16}\.distcp")
_TORCH_DATA = re.compile(
    r"__[0-9]+_[0-9]{1,6}\.distcp"
)  # Of format 1, or of the script's own save.
_FORMAT_1_PARTIAL = re.compile(r"step-[0-9]+\.partial-[0-9a-f]+")
_SET_ASIDE = re.compile(r"step-[0-9]+\.damaged-[0-9a-f]+")


def new_token() -> str:
    """It is in the names of one try's files, so that a writer that wakes up late spoils none."""
    return secrets.token_hex(8)


def data_file(rank: int, token: str) -> str:
    return f"__{rank}_{token}.distcp"


def marker_file(token: str) -> str:
    return f".unfinished-{token}"


class Folder(NamedTuple):
    step: int
    sizes: dict[str, int]  # Of its files.

    @staticmethod
    def read(storage: Storage, step: int) -> "Folder":
        listed = storage.list(f"step-{step}")
        return Folder(step, {name: size for name, size in listed.items() if size is not None})

    @property
    def name(self) -> str:
        return f"step-{self.step}"

    @property
    def markers(self) -> list[str]:
        return [*filter(_MARKER.fullmatch, self.sizes)]

    @property
    def has_foreign_save(self) -> bool:
        """Whether the script has used torch's writer here too, so that `.metadata` is its own."""
        is_format_2 = self.markers or any(map(_DATA.fullmatch, self.sizes))
        may_be_format_1 = FORMAT_1_VALUES in self.sizes or (INDEX in self.sizes and not is_format_2)
        return any(map(_TORCH_DATA.fullmatch, self.sizes)) and not may_be_format_1

    @property
    def own_files(self) -> list[str]:
        """In the order in which to remove them, so that what is left can still be recognized."""
        names = [INDEX, *filter(_DATA.fullmatch, self.sizes)]
        if not self.has_foreign_save:
            names += [TORCH_INDEX, *filter(_TORCH_DATA.fullmatch, self.sizes), FORMAT_1_VALUES]
        return [name for name in names if name in self.sizes] + self.markers


def list_folders(storage: Storage, foreign_steps: set[int] | None = None) -> list[Folder]:
    """Those that have files of Ringmend's, in ascending order.

    The others are added to `foreign_steps`, and those in it are not listed again.
    """
    foreign_steps = set() if foreign_steps is None else foreign_steps
    steps = {int(found[1]) for found in map(_FOLDER.fullmatch, storage.list()) if found}
    listed = [Folder.read(storage, step) for step in sorted(steps - foreign_steps)]
    foreign_steps.update(folder.step for folder in listed if not folder.own_files)
    return [folder for folder in listed if folder.own_files]


def list_set_aside(storage: Storage) -> list[str]:
    return sorted(filter(_SET_ASIDE.fullmatch, storage.list()))


def remove(storage: Storage, folder: Folder) -> None:
    names = folder.own_files
    if not folder.markers:
        names.append(marker_file(new_token()))
        with contextlib.suppress(OSError):  # Removing must work on a full disk.
            storage.create(f"{folder.name}/{names[-1]}", b"")
    else:
        storage.abort_uploads(folder.name, _DATA)
    for name in names:
        storage.remove(f"{folder.name}/{name}")
    storage.remove_empty_folder(folder.name)


def remove_unfinished_format_1(storage: Storage) -> None:
    for folder in filter(_FORMAT_1_PARTIAL.fullmatch, storage.list()):
        for name in storage.list(folder):
            storage.remove(f"{folder}/{name}")
        storage.remove_empty_folder(folder)


def set_aside(storage: Storage, folder: Folder) -> str:
    """Moves a damaged checkpoint to a folder that is never read or removed, and returns that."""
    target = f"{folder.name}.damaged-{secrets.token_hex(4)}"
    if storage.is_link(folder.name):  # Its files are another job's.
        storage.move(folder.name, target)
        return target
    storage.make_folder(target)
    for name in folder.own_files:
        storage.move(f"{folder.name}/{name}", f"{target}/{name}")
    storage.remove_empty_folder(folder.name)
    return target
