"""A standby: an interpreter that has imported what the ranks did, and waits to replace one.

| Module | Job |
|---|---|
| `record` | What a rank has imported, and in which environment |
| `recorder` | In a rank: makes that record, and sends it to the launcher |
| `start` | The program that the launcher runs |
| `serve` | Talks to the launcher, as cli/launch/standbys.h describes |
| `importer` | Imports ahead, and refuses if the result could differ from a cold start |
| `variables` | Which variables the imports read, and how to set those reads right for a rank |
| `program` | Runs the user's script or module as the interpreter would |

A standby loads this package under another name, so that `ringmend` itself is imported in its turn.
For that reason its modules import each other by relative names, and only `recorder` uses the rest.
"""
