"""Picks each package's wheel for the resolved toolchain, or fails in analysis with the reason."""

load("@rules_python//python:defs.bzl", "PyInfo")
load(":lock.bzl", "wheel_repository_name")
load(":toolchain.bzl", "PythonInfo")

_CURRENT = Label(":current")

def _missing_package_impl(ctx):
    version, locked = ctx.attr._python[PythonInfo].version, ctx.attr.versions
    if not locked:
        fail("This needs the Python package {}, which is not in {}. Add it there.".format(
            ctx.attr.package,
            ctx.attr.source,
        ))
    fail((
        "The Python toolchain {}, but {} is locked only for Python {}. Use a toolchain of such a " +
        'version, as register_toolchains("@xla_python//toolchains:all") does, or give xla_distribute ' +
        "your own packages with python.hub or python.lock."
    ).format("is Python " + version if version else "states no version", ctx.attr.package, ", ".join(locked)))

missing_package = rule(
    doc = "Stands for a package that `source` lacks, or that only other `versions` of Python have.",
    implementation = _missing_package_impl,
    attrs = {
        "package": attr.string(),
        "source": attr.string(),
        "versions": attr.string_list(),
        "_python": attr.label(default = _CURRENT),
    },
    provides = [PyInfo],
)

# buildifier: disable=unnamed-macro
def locked_packages(versions_of):
    """Declares an alias for each package.

    Args:
      versions_of: For each package, the versions of Python whose lock has it.
    """
    for version in {version: None for versions in versions_of.values() for version in versions}:
        native.config_setting(name = "is_" + version, flag_values = {_CURRENT: version})
    for name, versions in versions_of.items():
        missing_package(name = name + ".missing", package = name, versions = versions, tags = ["manual"])
        wheels = {":is_" + v: "@{}//:package".format(wheel_repository_name(v, name)) for v in versions}
        native.alias(name = name, actual = select(wheels | {"//conditions:default": name + ".missing"}))
