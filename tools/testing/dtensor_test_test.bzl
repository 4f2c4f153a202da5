"""Tests of dtensor_test: the targets that it declares, and each of its failure messages."""

load("@bazel_skylib//lib:unittest.bzl", "analysistest", "asserts", "loadingtest", "unittest")
load(":plan.bzl", "plan_targets", "test_file")

def _hardware(mode, gpus):
    def backend(platform, max_workers):
        return {"max_workers": max_workers, "platform": platform, "tags": [], "variables": ["VARIABLE"]}

    return struct(mode = mode, backends = {
        "2gpus": backend("cuda", gpus // 2),
        "cpu": backend("cpu", 0),
        "gpu": backend("cuda", gpus),
        "tpu": backend("tpu", 0),
    })

def _plan(mode = "detect", gpus = 0, **kwargs):
    targets = plan_targets(_hardware(mode, gpus), additional_backends = ["2gpus"], **kwargs)
    return {target.suffix: target for target in targets}

def _skipped(**kwargs):
    return [name for name, target in _plan(**kwargs).items() if target.lacks and "tfrt" not in name]

def _hardware_impl(ctx):
    env = unittest.begin(ctx)
    asserts.equals(env, ["gpu", "tpu", "2gpus"], _skipped())
    asserts.equals(env, ["tpu", "2gpus"], _skipped(gpus = 1))
    asserts.equals(env, ["tpu", "2gpus"], _skipped(gpus = 2, workers = 2))

    # Hardware that is demanded is never skipped: the runner fails the test.
    asserts.equals(env, ["tpu"], _skipped(mode = "cuda"))
    asserts.equals(env, ["gpu", "2gpus"], _skipped(mode = "tpu"))
    asserts.equals(env, [], _skipped(mode = "simulate"))

    simulated = _plan(mode = "simulate")
    asserts.equals(env, "1", simulated["gpu"].env["DISTRIBUTE_TEST_SIMULATE"])
    asserts.false(env, "DISTRIBUTE_TEST_SIMULATE" in simulated["cpu"].env)
    asserts.equals(env, [], simulated["gpu"].env_inherit)
    asserts.equals(env, ["VARIABLE"], _plan(gpus = 1)["gpu"].env_inherit)

    # The CUDA plugin is a download of gigabytes.
    asserts.false(env, "cuda_runner" in _plan()["gpu"].runner + simulated["gpu"].runner)
    asserts.true(env, "cuda_runner" in _plan(gpus = 1)["gpu"].runner)
    return unittest.end(env)

_hardware_test = unittest.make(_hardware_impl)

def _workers_impl(ctx):
    env = unittest.begin(ctx)
    target = _plan(workers = 3)["cpu"]
    asserts.equals(env, "3", target.env["DISTRIBUTE_TEST_WORKERS"])
    asserts.equals(env, ["job_runner"], target.runner)
    asserts.equals(env, ["cpu:3"], target.tags)
    asserts.equals(env, [], _plan()["cpu"].runner)
    asserts.equals(env, ":a.py", test_file("a", ["b.py", ":a.py"], None))
    return unittest.end(env)

_workers_test = unittest.make(_workers_impl)

def _reasons_impl(ctx):
    env = unittest.begin(ctx)
    plan = _plan(disable = {"cpu": "no", "gpu": "costs $5"}, enable = ["cpu"], disable_tfrt = {"cpu": "twin", "gpu": "twin"})
    reasons = {name: target.env.get("DISTRIBUTE_TEST_DISABLED") for name, target in plan.items() if "manual" in target.tags}
    asserts.equals(env, {"cpu_tfrt": "twin", "gpu": "costs $$5", "gpu_tfrt": "costs $$5"}, reasons)
    return unittest.end(env)

_reasons_test = unittest.make(_reasons_impl)

def _runfiles_impl(ctx):
    env = analysistest.begin(ctx)
    target = analysistest.target_under_test(env)
    files = " ".join([file.short_path for file in target[DefaultInfo].default_runfiles.files.to_list()])
    for wanted in ["_psutil/", "_pytest/", "_absl_py/", "attributes_helper.py", "testing/BUILD"]:
        asserts.true(env, wanted in files, wanted + " is missing")
    for unwanted in ["_tqdm/", "_jax/", "launcher.py"]:
        asserts.false(env, unwanted in files, unwanted + " is not needed")
    return analysistest.end(env)

_runfiles_test = analysistest.make(_runfiles_impl)

def _call_impl(ctx):
    kwargs = json.decode(ctx.attr.kwargs)
    if "srcs" in kwargs:
        test_file("name", kwargs["srcs"], kwargs.get("main"))
    else:
        plan_targets(_hardware("detect", 0), **kwargs)

# A failure while loading cannot be caught, so this rule runs the macro's checks during analysis.
_call = rule(implementation = _call_impl, attrs = {"kwargs": attr.string()})

def _failure_impl(ctx):
    env = analysistest.begin(ctx)
    asserts.expect_failure(env, "dtensor_test: " + ctx.attr.message)
    return analysistest.end(env)

_failure_test = analysistest.make(_failure_impl, expect_failure = True, attrs = {"message": attr.string()})

_UNKNOWN = " names the unknown backend 'cuda'. The backends are 2gpus, cpu, gpu, tpu."
_FAILURES = [
    ({attribute: value}, attribute + _UNKNOWN)
    for attributes, value in [
        (["additional_backends", "disable", "disable_tfrt", "enable"], ["cuda"]),
        (["backend_deps", "backend_tags", "shard_count"], {"cuda": 1}),
    ]
    for attribute in attributes
] + [
    ({"disable": "gpu"}, 'disable must be a list of backends, but is "gpu".'),
    ({"disable": {"cuda": "why"}}, "disable" + _UNKNOWN),
    ({"disable_tfrt": {"gpu": True}}, "disable_tfrt needs a reason for 'gpu', but has True."),
    ({"shard_count": 4}, "shard_count must be a dict of backends, but is 4."),
    ({"shard_count": {"cpu": 0}}, "each shard_count must be a whole number of at least 1, but is 0."),
    ({"workers": "2"}, 'workers must be a whole number of at least 1, but is "2".'),
    ({"devices": 0}, "devices must be a whole number of at least 1, but is 0."),
    ({"srcs": ["a.py", "b.py"]}, 'the test file name.py is not in srcs. Set main to one of ["a.py", "b.py"].'),
    ({"main": "b.py", "srcs": ["a.py"]}, "the test file b.py is not in srcs."),
]

def _declared_targets(name, subject):
    """Reads back what the real macro declared for `subject`, which BUILD has."""
    tests = {
        target.removeprefix(subject + "_"): rule
        for target, rule in native.existing_rules().items()
        if target.startswith(subject + "_") and rule["kind"] == "py_test"
    }

    def tagged(tag):
        return sorted([suffix for suffix, rule in tests.items() if tag in rule["tags"]])

    def both(*backends):
        return sorted([backend + twin for backend in backends for twin in ("", "_tfrt")])

    env = loadingtest.make(name)
    everything = both("cpu", "gpu", "tpu", "2gpus")
    loadingtest.equals(env, "names", everything, sorted(tests))
    loadingtest.equals(env, "suite", len(everything), len(native.existing_rule(subject)["tests"]))
    loadingtest.equals(env, "tags", everything, tagged("any_jax"))
    loadingtest.equals(env, "backend_tags", both("2gpus"), tagged("pair"))
    loadingtest.equals(env, "kind_tags", [both("gpu", "2gpus"), both("gpu")], [tagged("gpu"), tagged("backend=gpu")])
    loadingtest.equals(env, "disable_and_enable", ["2gpus_tfrt"] + both("gpu", "tpu"), tagged("manual"))
    stock = [suffix for suffix, rule in tests.items() if rule["env"].get("XLA_PY_RUNTIME") == "stock"]
    loadingtest.equals(env, "twins", [[s for s in everything if "tfrt" in s]] * 2, [sorted(stock), tagged("tfrt")])
    loadingtest.equals(env, "shard_count", [2, -1], [tests[s].get("shard_count", -1) for s in ("cpu", "gpu")])
    loadingtest.equals(env, "size", ["small", "moderate"], [tests["tpu"]["size"], tests["tpu"]["timeout"]])

def dtensor_test_tests(name, subject):
    """Declares the tests.

    Args:
      name: The start of their names.
      subject: A dtensor_test of this package that uses every attribute.
    """
    _declared_targets(name, subject)
    _hardware_test(name = name + "_hardware", size = "small")
    _workers_test(name = name + "_workers", size = "small")
    _reasons_test(name = name + "_reasons", size = "small")
    _runfiles_test(name = name + "_runfiles", size = "small", target_under_test = subject + "_cpu")
    for index, (kwargs, message) in enumerate(_FAILURES):
        case = "{}_refuses_{}_{}".format(name, kwargs.keys()[0], index)
        _call(name = case + ".call", kwargs = json.encode(kwargs), tags = ["manual"])
        _failure_test(name = case, size = "small", message = message, target_under_test = case + ".call")
