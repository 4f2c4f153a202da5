"""A repository for each package of a lock."""

load(":interpreters.bzl", "interpreter_for", "run_module")

# The runfiles hold one link to the folder, not one for each of its thousands of files. Bazel does
# not look inside a folder, so requirements.txt stands for its contents.
_WHEEL_BUILD = """\
load("@rules_python//python:defs.bzl", "py_library")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "files",
    data = ["requirements.txt", "site-packages"],
    imports = ["site-packages"],
    tags = {pin},
)

py_library(
    name = "package",
    tags = {tags},
    deps = {deps},
)
"""

def _wheel_impl(ctx):
    ctx.file("requirements.txt", "\n".join(ctx.attr.requirements))
    version = ctx.attr.python_version
    arguments = ["requirements.txt", ctx.path("site-packages"), version]
    modules = run_module(ctx, "tools.python.install", python = interpreter_for(ctx, version), *arguments)
    ctx.file("BUILD", _WHEEL_BUILD.format(
        pin = ctx.attr.package_tags,
        tags = ["provides=" + module for module in modules] + ctx.attr.package_tags,
        deps = [":files"] + ["@{}//:files".format(dep) for dep in ctx.attr.deps],
    ))

_wheel = repository_rule(
    implementation = _wheel_impl,
    attrs = {
        "deps": attr.string_list(),
        "package_tags": attr.string_list(),
        "python_version": attr.string(),
        "requirements": attr.string_list(),
    },
)

def declare_wheels(plan):
    for attributes in plan:
        _wheel(**attributes)
