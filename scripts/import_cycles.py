"""A contract for import-linter: no module imports itself through others.

The built-in `acyclic_siblings` misses a cycle that passes through a package's `__init__.py`.
"""

import graphlib

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class AcyclicModules(Contract):
    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        imports = {name: _imported_by(graph, name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["cycle"]))


def _imported_by(graph: ImportGraph, importer: str) -> set[str]:
    """The native module has no source, so the graph takes its import for that of the package."""
    return {
        imported
        for imported in graph.find_modules_directly_imported_by(importer)
        for details in graph.get_import_details(importer=importer, imported=imported)
        if details["line_contents"] != "from ringmend import _core"
    }
