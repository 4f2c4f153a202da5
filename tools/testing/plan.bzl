"""Works out the targets of one dtensor_test, without declaring any."""

_DEFAULT_BACKENDS = ["cpu", "gpu", "tpu"]
_DISABLED = ["manual", "disabled"]

def _check_backends(hardware, attribute, names, kind):
    if type(names) != kind:
        fail("dtensor_test: {} must be a {} of backends, but is {}.".format(attribute, kind, repr(names)))
    for name in names:
        if name not in hardware.backends:
            fail("dtensor_test: {} names the unknown backend '{}'. The backends are {}.".format(
                attribute,
                name,
                ", ".join(hardware.backends),
            ))

def _reasons(hardware, attribute, backends):
    """Returns the reason for each backend, which is empty in the form of a list."""
    if type(backends) != "dict":
        _check_backends(hardware, attribute, backends, "list")
        return {backend: "" for backend in backends}
    _check_backends(hardware, attribute, backends, "dict")
    for backend, reason in backends.items():
        if type(reason) != "string" or not reason.strip():
            fail("dtensor_test: {} needs a reason for '{}', but has {}.".format(attribute, backend, repr(reason)))
    return backends

def _check_count(attribute, value):
    if type(value) != "int" or value < 1:
        fail("dtensor_test: {} must be a whole number of at least 1, but is {}.".format(attribute, repr(value)))

def test_file(name, srcs, main):
    """Returns the one of `srcs` that holds the cases.

    Args:
      name: The macro's name.
      srcs: The macro's srcs.
      main: The macro's main, or None.

    Returns:
      An element of `srcs`.
    """
    if not main and len(srcs) == 1:
        return srcs[0]
    wanted = main or name + ".py"
    for src in srcs:
        if str(src).removeprefix(":") == str(wanted).removeprefix(":"):
            return src
    fail("dtensor_test: the test file {} is not in srcs. Set main to one of {}.".format(wanted, srcs))

def plan_targets(
        hardware,
        disable = [],
        enable = [],
        disable_tfrt = [],
        additional_backends = [],
        backend_tags = {},
        backend_deps = {},
        shard_count = None,
        workers = 1,
        devices = None):
    """Returns a struct for each target. See dtensor_test for the arguments.

    Args:
      hardware: HARDWARE, from @xla_hardware.
      disable: A list of backends, or a dict with their reasons.
      enable: A list of backends.
      disable_tfrt: Like `disable`.
      additional_backends: A list of backends.
      backend_tags: A dict by backend.
      backend_deps: A dict by backend.
      shard_count: A dict by backend, or None.
      workers: A number.
      devices: A number, or None.

    Returns:
      A list of structs. `runner` and `lacks` name targets of this package.
    """
    shard_count = {} if shard_count == None else shard_count
    disable = _reasons(hardware, "disable", disable)
    _check_backends(hardware, "enable", enable, "list")
    disable_tfrt = _reasons(hardware, "disable_tfrt", disable_tfrt)
    _check_backends(hardware, "additional_backends", additional_backends, "list")
    _check_backends(hardware, "backend_tags", backend_tags, "dict")
    _check_backends(hardware, "backend_deps", backend_deps, "dict")
    _check_backends(hardware, "shard_count", shard_count, "dict")
    _check_count("workers", workers)
    if devices != None:
        _check_count("devices", devices)
    for shards in shard_count.values():
        _check_count("each shard_count", shards)

    targets = []
    for backend in depset(_DEFAULT_BACKENDS + additional_backends).to_list():
        facts = hardware.backends[backend]
        platform = facts["platform"]
        simulated = platform != "cpu" and hardware.mode == "simulate"
        real = platform != "cpu" and not simulated
        skipped = real and facts["max_workers"] < workers and hardware.mode != platform

        runner = ["job_runner"] if workers > 1 else []
        if platform != "cpu":
            runner.append("cuda_runner" if platform == "cuda" and real and not skipped else "accelerator_runner")
        env = {"DISTRIBUTE_TEST_BACKEND": backend, "DISTRIBUTE_TEST_WORKERS": str(workers)}
        if devices:
            env["DISTRIBUTE_TEST_DEVICES"] = str(devices)
        if simulated:
            env["DISTRIBUTE_TEST_SIMULATE"] = "1"
        tags = facts["tags"] + backend_tags.get(backend, [])
        if workers > 1:
            tags.append("cpu:{}".format(workers))

        for twin in (False, True):
            reason = None if backend in enable else disable.get(backend)
            if twin and not reason:
                reason = disable_tfrt.get(backend, reason)
            own_env = {"XLA_PY_RUNTIME": "stock"} if twin else {}
            if reason:
                # For `bazel query`. In a tag it could be taken for other tags.
                own_env["DISTRIBUTE_TEST_DISABLED"] = reason.replace("$", "$$")
            targets.append(struct(
                backend = backend,
                suffix = backend + ("_tfrt" if twin else ""),
                tags = tags + (["tfrt"] if twin else []) + ([] if reason == None else _DISABLED),
                env = env | own_env,
                env_inherit = facts["variables"] if real else [],
                deps = backend_deps.get(backend, []),
                shard_count = shard_count.get(backend),
                runner = runner,
                lacks = ["needs_" + platform] if skipped else [],
            ))
    return targets
