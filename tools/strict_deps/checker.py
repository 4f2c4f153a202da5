"""Compares one target's imports with what its direct dependencies provide."""

import dataclasses
import json
import pathlib
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence

from tools import build_files
from tools.strict_deps import imports

_OWN = ""


@dataclasses.dataclass
class Dep:
    label: str
    # "NAME.*" is NAME with everything in it.
    modules: Sequence[str]
    # (package, path) for each __init__.py and __init__.pyi.
    inits: Sequence[tuple[str, str]] = ()
    # Never reported as unused.
    optional: bool = False


@dataclasses.dataclass
class Target:
    label: str
    # (module, path), once for each name that the file can be imported by.
    sources: Sequence[tuple[str, str]]
    deps: Sequence[Dep]
    # "MODULE LABEL" for all that the deps depend on.
    below: Sequence[str]
    # The label and the folder of //third_party/py.
    packages: tuple[str, str]
    import_names: dict[str, str]
    # A JSON file with the label of each package of the user's hub.
    hub: str | None = None


def _parents(module: str) -> list[str]:
    """a.b.c, a.b and a."""
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _is_init(path: str) -> bool:
    return pathlib.PurePath(path).stem == "__init__"


class _Providers:
    """The modules of the target itself and of its direct deps."""

    def __init__(self, target: Target) -> None:
        inits = [(module, path) for module, path in target.sources if _is_init(path)]
        own = Dep(_OWN, [module for module, _ in target.sources], inits)
        self.labels: dict[str, set[str]] = {}
        self.inits: dict[str, dict[str, str]] = {}
        for dep in (own, *target.deps):
            for module in dep.modules:
                self.labels.setdefault(module, set()).add(dep.label)
            for package, path in dep.inits:
                self.inits.setdefault(package, {})[pathlib.PurePath(path).suffix] = path
        self.below = target.below

    def _of(self, keys: Iterable[str]) -> set[str]:
        return {label for key in keys for label in self.labels.get(key, ())}

    def _exactly(self, module: str) -> set[str]:
        return self._of([module, *(f"{parent}.*" for parent in _parents(module))])

    def _namespace(self, module: str) -> set[str]:
        # `import orbax` is met by the wheel that has orbax.checkpoint.
        return self._of(k for k in self.labels if k.startswith(f"{module}.") and k.endswith(".*"))

    def further_down(self, module: str) -> str | None:
        lines = (line for line in self.below if line.startswith(f"{module} "))
        return next((line.partition(" ")[2] for line in lines), None)

    def _defines(self, package: str, name: str, importer: str) -> bool:
        files = self.inits.get(package)
        if files is None or name.startswith("__"):
            return True
        # `from . import name` in an __init__ does not provide itself.
        paths = [] if importer in files.values() else files.values()
        names = {
            n for path in paths for n in imports.defined_names(pathlib.Path(path).read_bytes())
        }
        dynamic = "*" in names or ("__getattr__" in names and ".pyi" not in files)
        return name in names or (dynamic and not self.further_down(f"{package}.{name}"))

    def meeting(self, statement: imports.Import, importer: str) -> set[str]:
        """The deps that provide an import, each on its own."""
        module, name = statement.module, statement.name
        if name is None:
            return self._exactly(module) or self._namespace(module)
        found = self._exactly(f"{module}.{name}") or self._namespace(f"{module}.{name}")
        if not found and self._exactly(module) and self._defines(module, name, importer):
            return self._exactly(module)
        return found

    def on_the_way(self, statement: imports.Import) -> set[str]:
        """The deps whose __init__ an import runs."""
        return self._of(_parents(statement.module))


def _imports(target: Target) -> Iterator[tuple[str, imports.Import | SyntaxError]]:
    # A file's first name is from its innermost import root.
    for path, module in {path: module for module, path in reversed(target.sources)}.items():
        package = module if _is_init(path) else module.rpartition(".")[0]
        try:
            for statement in imports.find(pathlib.Path(path).read_bytes(), package):
                if statement.module.partition(".")[0] not in (*sys.stdlib_module_names, "__main__"):
                    yield path, statement
        except SyntaxError as error:
            yield path, error


def _hub_labels(target: Target) -> dict[str, str]:
    return json.loads(pathlib.Path(target.hub).read_text()) if target.hub else {}


def _label_to_add(target: Target, providers: _Providers, module: str) -> str | None:
    """Runs only when the build fails anyway, so it may look at files that are not inputs."""
    if label := providers.further_down(module):
        return label
    for package, label in _hub_labels(target).items():
        if target.import_names.get(package, package) == module:
            return label
    prefix, folder = target.packages
    for build in sorted(pathlib.Path(folder).glob("*/BUILD")):
        package = build.parent.name
        if target.import_names.get(package, package) == module:
            return f"{prefix}/{package}"
    return build_files.library_of(pathlib.Path(), module)


def _missing(target: Target, providers: _Providers, statement: imports.Import) -> str:
    module = statement.module
    full = f"{module}.{statement.name}" if statement.name else module
    wheels = (target.packages[0], *_hub_labels(target).values())
    for candidate in dict.fromkeys([full, module, module.partition(".")[0]]):
        # The top package stands for its contents only if it is a wheel.
        label = _label_to_add(target, providers, candidate)
        if label and candidate not in (full, module) and not label.startswith(wheels):
            continue
        if label and candidate not in providers.labels:
            shown = candidate if candidate == full else module
            fix = _buildozer("add", label, target)
            return f"imports {shown}, which no direct dependency provides. Add {label}:\n{fix}"
    return (
        f"imports {full}, which no direct dependency provides, nor any target that could be found. "
        f"Add its library or package to the deps of {target.label}: it may be in another "
        "repository, or have another name in your hub. Or declare a py_library, or lock it."
    )


def _buildozer(verb: str, dep: str, target: Target) -> str:
    return "    " + shlex.join(["buildozer", f"{verb} deps {dep}", target.label])


def check(target: Target) -> tuple[list[str], list[str]]:
    """Returns the messages about missing deps and those about unused ones."""
    providers = _Providers(target)
    missing, used = [], set()
    for path, statement in _imports(target):
        if isinstance(statement, SyntaxError):
            return [f"{path}:{statement.lineno}: {statement.msg}"], []
        labels = providers.meeting(statement, path)
        used |= labels | providers.on_the_way(statement)
        if not labels and not statement.optional:
            missing.append(f"{path}:{statement.line}: {_missing(target, providers, statement)}")
    unused = [
        f"{target.label} imports nothing from {dep.label}. Move it to runtime_deps if it is "
        f"needed all the same, or else:\n{_buildozer('remove', dep.label, target)}"
        for dep in target.deps
        if dep.label not in used and not dep.optional
    ]
    return list(dict.fromkeys(missing)), unused
