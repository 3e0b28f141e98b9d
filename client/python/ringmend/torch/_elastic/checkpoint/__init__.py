"""Checkpoints: snapshots in a directory. docs/checkpoints.md describes the formats.

| File | Job |
|---|---|
| `storage` | Files in a local folder or an object store |
| `checksums` | Writes and reads a file with a checksum for each block |
| `folders` | Which `step-N` folders a directory has, and removing or setting aside one |
| `formats`, `source`, `format1` | Verifies and reads one checkpoint |
| `writer` | Writes one, through torch's own writer |
| `lease` | Lets one job at a time write to a directory |
| `together` | One operation on storage by all ranks, with one outcome |
| `save` | The steps of one save, on a thread, with retries |
| `saver` | A job's directory, from its first attempt to its last |
"""
