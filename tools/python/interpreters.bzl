"""Finds and runs this host's Python interpreters, for repository rules."""

SETTING = "DISTRIBUTE_PYTHON"
_CHOSEN = Label("@xla_python//:interpreter.txt")
_PROBE = "import os, sys; print('%d.%d' % sys.version_info[:2], os.path.realpath(sys.executable))"

def run_module(ctx, module, *args, python = None):
    """Runs a module of this repository with the chosen interpreter.

    Args:
      ctx: The repository context.
      module: The module's name.
      *args: Its arguments.
      python: Another interpreter.

    Returns:
      What it prints, read as JSON.
    """

    # Both reads also tell Bazel to fetch again when the file changes.
    python = python or ctx.read(_CHOSEN)
    folder, _, file = module.replace(".", "/").rpartition("/")
    script = ctx.path(Label("//{}:{}.py".format(folder, file)))
    ctx.read(script)
    root = str(script)[:-len(module + ".py")]
    result = ctx.execute(
        [python, "-B", "-m", module] + list(args),
        environment = {"PYTHONPATH": root},
        timeout = 3600,
    )
    if result.return_code:
        fail(result.stderr)
    return json.decode(result.stdout)

def _candidates(ctx, version):
    """The places of python3.X. A pyenv shim fails unless its version is the active one."""
    folders = [ctx.path(folder) for folder in ctx.os.environ.get("PATH", "").split(":") if folder]
    home = ctx.os.environ.get("HOME", "")
    for store in [
        (ctx.os.environ.get("PYENV_ROOT") or home + "/.pyenv") + "/versions",
        ctx.os.environ.get("UV_PYTHON_INSTALL_DIR") or home + "/.local/share/uv/python",
    ]:
        if ctx.path(store).exists:
            folders += [path.get_child("bin") for path in ctx.path(store).readdir(watch = "no")]
    paths = [folder.get_child("python" + version) for folder in folders]
    return [path for path in paths if path.exists]

def find_interpreter(ctx, versions):
    """Returns the version and the path of the interpreter that DISTRIBUTE_PYTHON picks.

    Args:
      ctx: The repository context.
      versions: The versions that will do.

    Returns:
      A pair of strings.
    """
    setting = ctx.os.environ.get(SETTING, "")
    if setting.startswith("/"):
        candidates = [setting]
    elif setting in versions:
        candidates = _candidates(ctx, setting)
    elif setting:
        fail("{} is '{}'. Set it to one of {}, or to the absolute path of an interpreter.".format(
            SETTING,
            setting,
            ", ".join(versions),
        ))
    else:
        candidates = ["python3"] + [path for v in reversed(versions) for path in _candidates(ctx, v)]
    found = "It does not run."
    for candidate in candidates:
        result = ctx.execute([candidate, "-I", "-c", _PROBE])
        if result.return_code == 0:
            version, _, path = result.stdout.strip().partition(" ")
            if version in versions and (version == setting or setting not in versions):
                return version, path
            found = "It is Python {}, and not one of {}.".format(version, ", ".join(versions))
    if setting.startswith("/"):
        fail("{} is {}. {}".format(SETTING, setting, found))
    fail(("Found no Python {} on PATH, in pyenv or among uv's. Install it, or pass " +
          "--repo_env={}=/path/to/python.").format(setting or " or ".join(versions), SETTING))

def interpreter_for(ctx, version):
    """Returns an interpreter of that version if the host has one, the chosen one first, or None.

    Args:
      ctx: The repository context.
      version: Such as "3.12".

    Returns:
      A path, or None.
    """
    for candidate in [ctx.read(_CHOSEN)] + _candidates(ctx, version):
        if ctx.execute([candidate, "-I", "-c", _PROBE]).stdout.startswith(version + " "):
            return candidate
    return None
