"""@xla_python: a toolchain for an interpreter of this host, and a target for each package."""

load(":interpreters.bzl", "SETTING", "find_interpreter")
load(":lock.bzl", "parse_lock", "wheel_plan")

_BUILD = """\
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")
load("{packages_bzl}", "locked_packages")
load(":environment.bzl", "INTERPRETER")

package(default_visibility = ["//visibility:public"])

exports_files(["packages.json"])

py_runtime(
    name = "runtime",
    interpreter_path = INTERPRETER,
    python_version = "PY3",
    stub_shebang = {shebang},
    {version}
)

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@rules_python//python:toolchain_type",
)

locked_packages({locked})

[alias(name = name, actual = actual) for name, actual in {hub}.items()]
"""

_TOOLCHAINS_BUILD = """\
toolchain(name = "python", toolchain = "//:runtimes", toolchain_type = "@rules_python//python:toolchain_type")
"""

# Without it, rules_python downloads an interpreter for these tools.
_EXEC_TOOLS = """\
load("@rules_python//python:py_exec_tools_toolchain.bzl", "py_exec_tools_toolchain")

py_exec_tools_toolchain(name = "tools", precompiler = "@rules_python//tools/precompiler")

toolchain(name = "exec_tools", toolchain = ":tools", toolchain_type = "@rules_python//python:exec_tools_toolchain_type")
"""

_WHEELS_BZL = """\
load("{rules}", "declare_wheels")

def xla_distribute_wheels():
    declare_wheels({plan})
"""

def _isolated(ctx, version, interpreter):
    """Returns a program that is the interpreter without the packages installed on the host."""
    result = ctx.execute([interpreter, "-I", "-m", "venv", "--without-pip", "venv"])
    if result.return_code:
        fail("{} cannot make a virtual environment: {}".format(interpreter, result.stderr))

    # A script, since rules_python links to it from an environment that would admit them again.
    program = ctx.path("bin/python" + version)
    python = str(ctx.path("venv/bin/python")).replace("'", "'\\''")
    ctx.file(program, "#!/bin/sh\nexec '{}' \"$@\"\n".format(python), executable = True)
    return str(program)

def _has_own_rules(ctx):
    """Whether rules_python has rules of its own, where old releases use those built into Bazel 7."""
    rules = ctx.path(Label("@rules_python//python:defs.bzl")).dirname
    return rules.get_child("py_exec_tools_toolchain.bzl").exists

def _hub_packages(ctx):
    """Returns the label of each package of the hub."""
    hub = ctx.attr.hub
    root = ctx.path(hub.same_package_label("BUILD.bazel")).dirname
    if not root.get_child("requirements.bzl").exists:
        fail("The hub {} is not one of pip.parse. Name it with its @, as in \"@pip\".".format(hub))
    ctx.read(root.get_child("requirements.bzl"))  # It changes with the list of packages.
    names = [path.basename for path in root.readdir() if path.get_child("BUILD.bazel").exists]
    return {name: str(hub.relative("//" + name)) for name in names if name[0] != "_"}

def _python_environment_impl(ctx):
    version, interpreter = find_interpreter(ctx, ctx.attr.versions)
    locked, plan, hub, source, labels = {}, [], {}, "the locks", {}
    for lock, python in ctx.attr.locks.items():
        text = ctx.read(lock)
        plan += wheel_plan(python, text)
        for name in parse_lock(text):
            locked.setdefault(name, []).append(python)
    if ctx.attr.hub:
        hub = _hub_packages(ctx)
        prefix = "@" + ctx.attr.hub.workspace_name.replace("~", "+").rstrip("+").split("+")[-1]
        source, labels = "the hub " + prefix, {name: prefix + "//" + name for name in hub}

    own_rules, numbers = _has_own_rules(ctx), dict(zip(["major", "minor"], version.split(".")))
    ctx.file("toolchains/BUILD", (_EXEC_TOOLS if own_rules else "") + _TOOLCHAINS_BUILD)
    ctx.file("interpreter.txt", interpreter)
    ctx.file("packages.json", json.encode(labels))
    ctx.file("environment.bzl", "INTERPRETER = {}\nPACKAGES = struct(names = {}, source = {})\n".format(
        repr(_isolated(ctx, version, interpreter)),
        list(locked or hub),
        repr(source),
    ))
    ctx.file("wheels.bzl", _WHEELS_BZL.format(rules = Label(":wheels.bzl"), plan = plan))
    ctx.file("BUILD", _BUILD.format(
        packages_bzl = Label(":packages.bzl"),
        shebang = repr("#!{} -IS".format(interpreter)),
        version = "interpreter_version_info = {},".format(numbers) if own_rules else "",
        locked = locked,
        hub = hub,
    ))

python_environment = repository_rule(
    doc = "The interpreter that DISTRIBUTE_PYTHON picks, and the packages of the locks or the hub.",
    implementation = _python_environment_impl,
    attrs = {
        "hub": attr.label(),
        "locks": attr.label_keyed_string_dict(),
        "versions": attr.string_list(doc = "The versions of Python that may be picked."),
    },
    environ = [SETTING],
    configure = True,
)
