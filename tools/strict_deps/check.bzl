"""The action that checks one target's imports. checker.py reads what it is given."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@xla_python//:environment.bzl", "INTERPRETER")
load("//third_party/py:defs.bzl", "IMPORT_NAMES")
load("//tools/python:lock.bzl", "normalize")
load("//tools/python:toolchain.bzl", "PythonInfo")

_ModulesInfo = provider(
    doc = "What can be imported from a Python target, whichever rule or macro declared it.",
    fields = {
        "below": "depset of 'MODULE LABEL', for the target and all that it depends on",
        "inits": "list of (package, File), for its __init__.py and __init__.pyi files",
        "modules": "list of its own modules. 'NAME.*' is NAME with everything in it",
        "wheels": "depset of (name, version, label), for each installed package at or below it",
    },
)

def _repository_path(file):
    path = file.short_path
    return path.split("/", 2)[2] if path.startswith("../") else path

def _modules_of(files, label, imports):
    """Returns (module, File) for each name that each file can be imported by."""
    roots = [paths.normalize(paths.join(label.package, folder)) + "/" for folder in imports]
    roots = depset([root for root in roots if root != "./"] + [""]).to_list()
    found = []
    for file in files:
        path = _repository_path(file)
        for root in roots:
            if path.startswith(root):
                parts = path[len(root):].split("/")
                parts[-1] = parts[-1].partition(".")[0]
                module = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)

                # A generated folder's contents are not known yet.
                found.append((module + ".*" if file.is_directory else module, file))
    return found

def _label_text(label):
    # A module's canonical name is its own with a mark at the end.
    repository = "@" + label.workspace_name.rstrip("~+") if label.workspace_name else ""
    name = "" if label.package.split("/")[-1] == label.name else ":" + label.name
    return "{}//{}{}".format(repository, label.package, name)

def _tag_values(attrs, key):
    return [tag.removeprefix(key + "=") for tag in attrs.tags if tag.startswith(key + "=")]

def _wheel_modules(files):
    """Returns the modules and regular packages of a hub's wheel, through any namespace packages."""
    found = [file.path.partition("/site-packages/")[2] for file in files if file.is_source and file.extension in ("py", "so")]
    packages = {path.removesuffix("/__init__.py"): True for path in found}
    modules = {}
    for path in found:
        parts = path.split("/")
        ends = [end for end in range(1, len(parts) + 1) if "/".join(parts[:end]) in packages]
        modules["/".join(parts[:ends[0]]).partition(".")[0].replace("/", ".")] = True
    return list(modules)

def _modules_aspect_impl(target, ctx):
    attrs = ctx.rule.attr
    deps = [dep[_ModulesInfo] for dep in getattr(attrs, "deps", []) if _ModulesInfo in dep]
    pin = zip(_tag_values(attrs, "pypi_name"), _tag_values(attrs, "pypi_version"))
    wheels = depset(
        [(normalize(name), version, target.label) for name, version in pin],
        transitive = [dep.wheels for dep in deps],
    )
    if pin:
        # All that lies in a wheel's modules is theirs, also what they make up, such as six.moves.
        modules = _tag_values(attrs, "provides") or _wheel_modules(ctx.rule.files.srcs + ctx.rule.files.data)

        # Since rules_python 2.3 the files are in a target of their own, which is in srcs and deps.
        inner = [src[_ModulesInfo] for src in attrs.deps if src.label in [each.label for each in attrs.srcs]]
        modules = depset([module + ".*" for module in modules] + [m for info in inner for m in info.modules])
        return [_ModulesInfo(modules = modules.to_list(), inits = [], below = depset(), wheels = wheels)]

    files = [file for file in target[DefaultInfo].files.to_list() if file.extension == "py" or file.is_directory]
    if files or not deps:
        files += [file for file in getattr(ctx.rule.files, "data", []) if file.extension in ("pyi", "so")]
        found = _modules_of(files, target.label, getattr(attrs, "imports", []))
        modules = [module for module, _ in found]
        inits = [(module, file) for module, file in found if file.basename.startswith("__init__.py")]
        own = ["{} {}".format(module, _label_text(target.label)) for module in modules]
    else:
        # A library without sources stands for its deps.
        modules = [module for dep in deps for module in dep.modules]
        inits = [init for dep in deps for init in dep.inits]
        own = []
    below = depset(own, transitive = [dep.below for dep in deps])
    return [_ModulesInfo(modules = modules, inits = inits, below = below, wheels = wheels)]

_modules_aspect = aspect(implementation = _modules_aspect_impl, attr_aspects = ["deps"])

def _describe(dep, name, optional):
    info = dep[_ModulesInfo]
    inits = [(package, file.path) for package, file in info.inits]
    return {"inits": inits, "label": name, "modules": info.modules, "optional": optional}

def _check_one_version_each(ctx):
    """Of two copies of a package, the order of the deps would silently pick one."""
    deps = ctx.attr.deps + ctx.attr.optional_deps + ctx.attr.runtime_deps
    seen = {}
    for name, version, label in depset(transitive = [dep[_ModulesInfo].wheels for dep in deps]).to_list():
        first_version, first = seen.setdefault(name, (version, label))
        if first_version != version:
            fail((
                "{} would get {} {} from {} and {} from {}. To take all packages from your hub, " +
                'give the extension `python` of xla_distribute the tag hub(repository = "@HUB").'
            ).format(ctx.attr.rule_name, name, first_version, first, version, label))

def _interpreter(ctx):
    """Returns the toolchain's interpreter and files, since each Python has its own syntax."""
    python = ctx.attr._python[PythonInfo]
    if not python.version:
        return INTERPRETER, depset()
    if int(python.version[2:].rstrip("tdmu")) < 11:
        fail("The Python toolchain is Python {}, but xla_distribute needs 3.11 or later.".format(python.version))
    return python.interpreter, python.files

def _strict_deps_check_impl(ctx):
    _check_one_version_each(ctx)
    interpreter, interpreter_files = _interpreter(ctx)

    # The names as the BUILD file has them, where no select() hides them.
    names = ctx.attr.dep_names or [_label_text(dep.label) for dep in ctx.attr.deps]
    sources = [file for file in ctx.files.srcs if file.extension in ("py", "pyi")]
    infos = [dep[_ModulesInfo] for dep in ctx.attr.deps + ctx.attr.optional_deps]
    stamp = ctx.actions.declare_file(ctx.label.name + ".ok")
    own = Label("//third_party/py")

    args = ctx.actions.args().use_param_file("@%s", use_always = True).set_param_file_format("multiline")
    args.add(json.encode({
        "deps": [_describe(dep, name, False) for dep, name in zip(ctx.attr.deps, names)] +
                [_describe(dep, _label_text(dep.label), True) for dep in ctx.attr.optional_deps],
        "fail_on_unused": "fail_on_unused_deps" in ctx.features,
        "hub": ctx.file._hub.path,
        "import_names": IMPORT_NAMES,
        "label": _label_text(ctx.label.same_package_label(ctx.attr.rule_name)),
        "packages": [_label_text(own), paths.join(own.workspace_root, own.package)],
        "sources": [(module, file.path) for module, file in _modules_of(sources, ctx.label, ctx.attr.imports)],
        "stamp": stamp.path,
    }))
    args.add_all(depset(transitive = [info.below for info in infos]))
    ctx.actions.run(
        executable = interpreter,
        arguments = ["-BPS", "-m", "tools.strict_deps.main", args],
        env = {"PYTHONPATH": own.workspace_root or "."},
        inputs = sources + [ctx.file._hub] + [file for info in infos for _, file in info.inits],
        tools = depset(ctx.files._checker, transitive = [interpreter_files]),
        outputs = [stamp],
        execution_requirements = {"requires-worker-protocol": "json", "supports-workers": "1"},
        mnemonic = "StrictDeps",
        progress_message = "Checking the imports of %{label}",
    )
    return [OutputGroupInfo(_validation = depset([stamp]))]

strict_deps_check = rule(
    implementation = _strict_deps_check_impl,
    attrs = {
        "dep_names": attr.string_list(),
        "deps": attr.label_list(aspects = [_modules_aspect]),
        "imports": attr.string_list(),
        "optional_deps": attr.label_list(aspects = [_modules_aspect]),
        "rule_name": attr.string(),
        "runtime_deps": attr.label_list(aspects = [_modules_aspect]),
        "srcs": attr.label_list(allow_files = True),
        "_checker": attr.label(default = "//tools/strict_deps:checker_files"),
        "_hub": attr.label(default = "@xla_python//:packages.json", allow_single_file = True),
        "_python": attr.label(default = "//tools/python:current", cfg = "exec"),
    },
)
