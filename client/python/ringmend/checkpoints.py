"""Lists the checkpoints in a directory, and verifies every byte of each.

    python -m ringmend.checkpoints DIRECTORY

It exits with 0 if there is a checkpoint and all are whole, with 1 if not, and with 2 if the
directory cannot be read. It changes nothing, so it may run beside a job.
"""

import argparse
import sys

import ringmend
from ringmend._stack import printable
from ringmend.torch._elastic.checkpoint import folders
from ringmend.torch._elastic.checkpoint.checksums import DamageError
from ringmend.torch._elastic.checkpoint.folders import Folder
from ringmend.torch._elastic.checkpoint.formats import open_checkpoint
from ringmend.torch._elastic.checkpoint.storage import Storage
from ringmend.torch._elastic.options import url_of


def _examine(storage: Storage, folder: Folder) -> tuple[str, str]:
    """A verdict, and the details."""
    try:
        source = open_checkpoint(storage, folder)
        if source is None:
            return "unfinished", "it is being written, or its job was killed"
        source.verify()
        if damage := source.damage_to_torch_index():
            raise DamageError(f"{damage}, so Ringmend can read it but torch's loader cannot")
    except (DamageError, FileNotFoundError) as error:
        if Folder.read(storage, folder.step) != folder:
            return "unfinished", "a job is changing it"
        return "damaged", str(error)
    except ringmend.Error as error:
        return "unknown", str(error)
    size = sum(folder.sizes[name] for name in folder.own_files)
    ranks = "1 rank" if source.size == 1 else f"{source.size} ranks"
    return "whole", f"format {source.version}, {ranks}, {size / 2**20:.1f} MiB"


def _report(storage: Storage) -> int:
    verdicts = set()
    for folder in folders.list_folders(storage):
        verdict, details = _examine(storage, folder)
        verdicts.add(verdict)
        print(f"{folder.name:<14} {verdict:<11} {printable(details)}", flush=True)
    for name in folders.list_set_aside(storage):
        print(f"{name} was damaged, and has been set aside")
    if not verdicts - {"unfinished"}:
        print(f"{storage.label} has no checkpoint")
    return 0 if verdicts - {"unfinished"} == {"whole"} else 1


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m ringmend.checkpoints", description="Lists and verifies a job's checkpoints."
    )
    parser.add_argument("directory", help="a folder, or a URL such as s3://bucket/run")
    directory = parser.parse_args().directory
    try:
        return _report(Storage(url_of(directory)))
    except (OSError, ValueError) as error:
        print(f"cannot read the checkpoints: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
