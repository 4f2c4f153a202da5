"""One test source as a target for each backend."""

load("@rules_python//python:defs.bzl", "py_test")
load("@xla_hardware//:hardware.bzl", "HARDWARE")
load("//tools/strict_deps:macros.bzl", "ISOLATION", "checked_attributes")
load(":plan.bzl", "plan_targets", "test_file")

_MAIN = Label("//distribute/testing/runner:main.py")
_RUNNER = Label("//tools/testing:runner")

def dtensor_test(
        name,
        srcs,
        main = None,
        deps = [],
        data = [],
        args = [],
        env = {},
        size = None,
        tags = [],
        disable = [],
        enable = [],
        disable_tfrt = [],
        additional_backends = [],
        backend_tags = {},
        backend_deps = {},
        shard_count = None,
        workers = 1,
        devices = None,
        runtime_deps = [],
        strict_deps = True,
        **kwargs):
    """Declares NAME_BACKEND and NAME_BACKEND_tfrt for each backend, and the suite NAME.

    Args:
      name: The name of the suite, and the start of each test's.
      srcs: The test file and any helpers.
      main: The test file, if `srcs` has several and it is not NAME.py.
      deps: What `srcs` import.
      data: Files that the test reads.
      args: Options of pytest, and absl flags as --name=value.
      env: Environment variables.
      size: Bazel's test size.
      tags: Tags for every target.
      disable: Backends whose targets are tagged `manual`: a list, or a dict with the reasons.
      enable: Backends to take out of `disable` again.
      disable_tfrt: The same for the _tfrt twins, whatever `enable` says.
      additional_backends: Backends beyond cpu, gpu and tpu.
      backend_tags: More tags, by backend.
      backend_deps: More deps, by backend.
      shard_count: The number of shards, by backend.
      workers: The number of processes that run every case together.
      devices: The number of CPU devices in each worker, on the cpu backend.
      runtime_deps: Libraries that the test needs but does not import.
      strict_deps: Whether an import that `deps` do not provide fails the build.
      **kwargs: Other attributes of py_test, such as `timeout`.
    """
    targets = plan_targets(
        hardware = HARDWARE,
        disable = disable,
        enable = enable,
        disable_tfrt = disable_tfrt,
        additional_backends = additional_backends,
        backend_tags = backend_tags,
        backend_deps = backend_deps,
        shard_count = shard_count,
        workers = workers,
        devices = devices,
    )
    file = test_file(name, srcs, main)
    inherited = kwargs.pop("env_inherit", [])
    compatible = kwargs.pop("target_compatible_with", [])
    common = dict(kwargs, srcs = srcs, deps = deps, data = data, testonly = True)
    checked = {}
    for target in targets:
        # Backends without deps of their own share one check.
        check = name + "_" + target.backend if target.deps else name
        if check not in checked:
            checked[check] = checked_attributes(check, common, strict_deps, runtime_deps + [_RUNNER], target.deps, name)
        attributes = dict(checked[check])
        attributes["srcs"] = attributes["srcs"] + [_MAIN]
        attributes["deps"] = attributes["deps"] + [Label("//tools/testing:" + part) for part in target.runner + ["coverage_runner"]]
        py_test(
            name = name + "_" + target.suffix,
            main = _MAIN,
            args = args,
            env = ISOLATION | env | target.env | {"DISTRIBUTE_TEST_FILE": "$(rootpath {})".format(file)},
            env_inherit = inherited + target.env_inherit + ["DISTRIBUTE_TEST_AIM"],
            size = size,
            tags = depset(tags + target.tags).to_list(),
            shard_count = target.shard_count,
            target_compatible_with = compatible + [Label("//tools/testing:" + need) for need in target.lacks],
            legacy_create_init = False,
            **attributes
        )
    native.test_suite(
        name = name,
        tests = [name + "_" + target.suffix for target in targets],
        # A suite's tags also filter its tests, so a manual suite leaves out only the disabled.
        tags = ["manual", "-disabled"] if "manual" in tags else ["-manual"],
        visibility = kwargs.get("visibility"),
    )
