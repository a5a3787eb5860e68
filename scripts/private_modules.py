"""A contract for import-linter: a package's underscore modules are imported only inside it."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    def check(self, graph, verbose):
        found = [
            f"{importer} -> {module}"
            for module in sorted(graph.modules)
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if not _may_import(importer.split("."), module.split("."))
        ]
        return ContractCheck(kept=not found, metadata={"imports": found})

    def render_broken_contract(self, check):
        for line in check.metadata["imports"]:
            output.print_error(line, bold=False)


def _may_import(importer, module):
    hidden = [depth for depth, name in enumerate(module) if name.startswith("_")]
    return all(importer[:depth] == module[:depth] for depth in hidden)
