"""rules_python's py_library and py_binary, with every import checked against the direct deps."""

load("@rules_python//python:defs.bzl", _py_binary = "py_binary", _py_library = "py_library")
load(":check.bzl", "strict_deps_check")

# A toolchain's interpreter would otherwise import from ~/.local.
ISOLATION = {"PYTHONNOUSERSITE": "1"}

def _with_stubs_as_data(srcs, data):
    """Returns the Python files, the stubs, and `data` with the stubs that it lacked."""
    if type(srcs) != "list":
        return srcs, [], data
    stubs = [src for src in srcs if str(src).endswith(".pyi")]
    srcs = [src for src in srcs if src not in stubs]

    # A lazy_loader facade reads the stub beside it when it is imported.
    beside = [src + "i" for src in srcs if type(src) == "string" and src.split("/")[-1] == "__init__.py" and ":" not in src]
    stubs += [stub for stub in native.glob(beside, allow_empty = True) if stub not in stubs]
    return srcs, stubs, data + [stub for stub in stubs if type(data) != "list" or stub not in data]

def checked_attributes(name, attributes, strict_deps, runtime_deps, optional_deps = [], rule_name = None):
    """Declares the check of a Python target's imports.

    Args:
      name: The start of the check's name.
      attributes: The attributes of the Python target.
      strict_deps: Whether to check.
      runtime_deps: More deps, which provide no import.
      optional_deps: More deps, which provide imports but are never reported as unused.
      rule_name: The name that stands in the BUILD file, if it is not `name`.

    Returns:
      The attributes to declare the Python target with.
    """
    srcs, stubs, data = _with_stubs_as_data(attributes.get("srcs", []), attributes.get("data", []))
    deps = attributes.get("deps", [])
    imports = attributes.get("imports", [])
    if strict_deps and srcs:
        strict_deps_check(
            name = name + ".strict_deps",
            srcs = srcs + stubs,
            deps = deps,
            dep_names = [str(dep) for dep in deps] if type(deps) == "list" else [],
            optional_deps = optional_deps,
            runtime_deps = runtime_deps,
            imports = imports,
            rule_name = rule_name or name,
            tags = ["manual"],
            visibility = ["//visibility:private"],
            **{key: attributes[key] for key in ("features", "testonly") if key in attributes}
        )

        # It has no files. Bazel runs the validations of everything that a target depends on.
        data = data + [name + ".strict_deps"]

    # So that the code also imports when this repository is another's dependency.
    root = "/".join([".." for _ in native.package_name().split("/")]) if native.package_name() else "."
    return dict(
        attributes,
        srcs = srcs,
        data = data,
        deps = deps + optional_deps + runtime_deps,
        imports = imports + [root],
    )

def py_library(name, strict_deps = True, runtime_deps = [], **kwargs):
    """A py_library whose build fails on an import that no direct dependency provides.

    Args:
      name: The target's name.
      strict_deps: Whether to check the imports.
      runtime_deps: Libraries that are needed but not imported.
      **kwargs: The attributes of rules_python's py_library. `srcs` may also hold .pyi files.
    """
    _py_library(name = name, **checked_attributes(name, kwargs, strict_deps, runtime_deps))

def py_binary(name, strict_deps = True, runtime_deps = [], **kwargs):
    """A py_binary whose build fails on an import that no direct dependency provides.

    Args:
      name: The target's name.
      strict_deps: Whether to check the imports.
      runtime_deps: Libraries that are needed but not imported.
      **kwargs: The attributes of rules_python's py_binary.
    """
    kwargs["env"] = ISOLATION | kwargs.get("env", {})
    kwargs.setdefault("legacy_create_init", False)
    _py_binary(name = name, **checked_attributes(name, kwargs, strict_deps, runtime_deps))
