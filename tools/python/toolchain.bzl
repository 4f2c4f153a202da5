"""What the Python toolchain that Bazel resolved is, whoever registered it."""

_TYPE = Label("@rules_python//python:toolchain_type")

PythonInfo = provider(
    doc = "The resolved Python toolchain.",
    fields = {
        "files": "depset of the interpreter's files, which is empty for one of the host's",
        "interpreter": "a File, or an absolute path",
        "version": "such as '3.12', or '3.13t' for another ABI, or '' if the toolchain does not say",
    },
)

def _version_in(name):
    version = name.removeprefix("python")
    return version if name.startswith("python3.") and version[2:].rstrip("t").isdigit() else ""

def python_version(runtime):
    """Returns the `version` of PythonInfo.

    Args:
      runtime: A PyRuntimeInfo, of Bazel 7 or of any rules_python.

    Returns:
      A string.
    """

    # The name comes first: where a runtime states no version, rules_python fills in its default.
    path = runtime.interpreter.path if runtime.interpreter else runtime.interpreter_path
    named = _version_in(path.split("/")[-1])
    stated = getattr(runtime, "interpreter_version_info", None)
    if not named and getattr(stated, "minor", None) != None:
        return "{}.{}{}".format(stated.major, stated.minor, getattr(runtime, "abi_flags", ""))
    if not named and runtime.files:
        for file in runtime.files.to_list():
            if file.basename == "os.py":
                return _version_in(file.dirname.split("/")[-1])
    return named

def _current_python_impl(ctx):
    runtime = ctx.toolchains[_TYPE].py3_runtime
    version = python_version(runtime)
    return [
        config_common.FeatureFlagInfo(value = version),
        PythonInfo(
            files = runtime.files or depset(),
            interpreter = runtime.interpreter or runtime.interpreter_path,
            version = version,
        ),
    ]

current_python = rule(
    doc = "Gives PythonInfo. A config_setting can match the version in its `flag_values`.",
    implementation = _current_python_impl,
    toolchains = [_TYPE],
)
