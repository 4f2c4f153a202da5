"""Gives Bazel the library that `xla_py.find_library` finds."""

_SEARCH = Label("//xla_py/system:libraries.py")

# The compiler looks in these already, and naming one again would break its #include_next.
_COMPILER_INCLUDES = ("/usr/include/", "/usr/local/include/")

# DT_RPATH, unlike the newer DT_RUNPATH, also serves the library's own dependencies.
_BUILD = """\
load("{rules}", "cc_library")

cc_library(
    name = {name},
    srcs = [{file}],
    hdrs = glob(["include/**"], allow_empty = True),
    includes = ["include"],
    linkopts = ["-Wl,--disable-new-dtags", {rpath}],
    visibility = ["//visibility:public"],
)
"""

def _system_library_impl(ctx):
    # Both reads also tell Bazel to fetch again when the file changes.
    python = ctx.read(Label("@xla_python//:interpreter.txt"))
    ctx.read(_SEARCH)
    arguments = [ctx.attr.library, ctx.attr.header] + ctx.attr.symbols
    result = ctx.execute([python, "-I", "-B", ctx.path(_SEARCH)] + arguments)
    if result.return_code:
        fail(result.stderr + "Give Bazel a setting as --repo_env=NAME=VALUE.")
    found = json.decode(result.stdout)
    for variable in found["variables"]:
        ctx.getenv(variable)

    path, include = ctx.path(found["path"]), found["include_dir"]
    ctx.watch(path)
    ctx.symlink(path, "lib/" + path.basename)
    if ctx.attr.header and not (include + "/").startswith(_COMPILER_INCLUDES):
        ctx.symlink(include, "include")

    # Bazel expands variables in a linker option, then splits it as a shell would.
    rpath = "'-Wl,-rpath,{}'".format(str(path.dirname).replace("'", "'\\''").replace("$", "$$"))
    ctx.file("BUILD", _BUILD.format(
        rules = Label("@rules_cc//cc:defs.bzl"),
        name = repr(ctx.attr.library),
        file = repr("lib/" + path.basename),
        rpath = repr(rpath),
    ))
    env = {found["variables"][0]: found["path"]}
    ctx.file("library.bzl", "ENV = {}\n".format(repr(env)))

system_library = repository_rule(
    doc = """Finds a shared library on this host. Only a build that needs it searches.

`@NAME//:LIBRARY` is a cc_library with an rpath. `ENV` in `@NAME//:library.bzl`, given as the `env`
of a Python test or binary, makes `xla_py.find_library` return the same file.
""",
    implementation = _system_library_impl,
    attrs = {
        "header": attr.string(doc = "A header that must be found too, such as magma_v2.h."),
        "library": attr.string(doc = "Such as magma, for libmagma.so.", mandatory = True),
        "symbols": attr.string_list(doc = "Names that the library must define."),
    },
    configure = True,
)
