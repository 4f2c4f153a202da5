load("//:build_defs.bzl", "GPU_2DEVS_BACKEND", "dtensor_test", "py_library")
load("//third_party/py:defs.bzl", "jax_for_cuda")
load(":cpu_test.bzl", "cpu_test")
load(":dtensor_test_test.bzl", "dtensor_test_tests")

package(default_visibility = ["//visibility:public"])

# No platform has these. They name the cause when Bazel skips a test.
constraint_setting(name = "missing_hardware")

[
    constraint_value(
        name = "needs_" + platform,
        constraint_setting = ":missing_hardware",
    )
    for platform in ("cuda", "tpu")
]

config_setting(
    name = "collects_coverage",
    values = {"collect_code_coverage": "true"},
)

# What dtensor_test adds to a test's deps, under labels that the test cannot be using itself.
[
    py_library(
        name = name,
        testonly = True,
        tags = ["manual"],
        deps = deps,
    )
    for name, deps in {
        "accelerator_runner": ["//third_party/py/jax"],
        "coverage_runner": select({
            ":collects_coverage": ["//distribute/testing/runner:lines"],
            "//conditions:default": [],
        }),
        "job_runner": ["//distribute/testing/runner:jobs"],
        "runner": ["//distribute/testing/runner:main"],
    }.items()
]

jax_for_cuda(name = "cuda_runner")

py_library(
    name = "checkout",
    srcs = ["checkout.py"],
    visibility = ["//visibility:private"],
    deps = [
        "//distribute/testing:backends",
        "//distribute/testing/runner:hardware",
        "//distribute/testing/runner:jobs",
        "//distribute/testing/runner:session",
        "//distribute/testing/runner:target",
        "//third_party/py/pytest",
        "//tools:build_files",
    ],
)

py_library(
    name = "matrix",
    srcs = ["matrix.py"],
    visibility = ["//tools:__pkg__"],
    deps = [":shards"],
)

py_library(
    name = "shards",
    srcs = ["shards.py"],
    visibility = ["//tools:__pkg__"],
)

cpu_test(
    name = "checkout_test",
    size = "small",
    tags = ["any_jax"],
    runtime_deps = [":checkout"],
    deps = ["//third_party/py/pytest"],
)

dtensor_test(
    name = "attributes_test",
    size = "small",
    timeout = "moderate",
    srcs = [
        "attributes_helper.py",
        "attributes_test.py",
    ],
    additional_backends = [GPU_2DEVS_BACKEND],
    args = ["--colour=red"],
    backend_deps = {
        "2gpus": ["//third_party/py/tqdm"],
        "cpu": ["//third_party/py/psutil"],
    },
    backend_tags = {"2gpus": ["pair"]},
    data = ["BUILD"],
    devices = 5,
    disable = [
        "cpu",
        "gpu",
        "tpu",
    ],
    disable_tfrt = ["2gpus"],
    enable = ["cpu"],
    env = {"GREETING": "two words"},
    main = "attributes_test.py",
    shard_count = {"cpu": 2},
    tags = ["any_jax"],
    deps = [
        "//distribute/testing:backends",
        "//third_party/py/absl_py",
    ],
)

dtensor_test_tests(
    name = "macro",
    subject = "attributes_test",
)
