"""The FFI headers of the oldest supported jaxlib."""

load("//tools/python:interpreters.bzl", "run_module")
load("//tools/python:lock.bzl", "parse_lock")

_BUILD = """\
load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "jaxlib_headers",
    hdrs = glob(["include/**/*.h"]),
    defines = ["XLA_PY_JAXLIB_VERSION={}"],
    # Since Bazel 9, `includes` alone no longer keeps their warnings quiet.
    features = ["system_include_paths"],
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _jaxlib_headers_impl(ctx):
    jaxlib = parse_lock(ctx.read(ctx.attr.lock))["jaxlib"]
    ctx.file("requirements.txt", jaxlib.requirement)
    run_module(ctx, "tools.python.install", "requirements.txt", "wheel", ctx.attr.python_version, "--no-compile")
    ctx.execute(["mv", "wheel/jaxlib/include", "include"])
    ctx.delete("wheel")
    ctx.file("BUILD", _BUILD.format(jaxlib.version))

jaxlib_headers = repository_rule(
    doc = "The same files under every interpreter, so a change of Python rebuilds no C++.",
    implementation = _jaxlib_headers_impl,
    attrs = {
        "lock": attr.label(mandatory = True),
        "python_version": attr.string(mandatory = True),
    },
)
