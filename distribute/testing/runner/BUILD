load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//tools:__subpackages__"])

exports_files(
    ["main.py"],
    visibility = ["//visibility:public"],
)

py_library(
    name = "hardware",
    srcs = ["hardware.py"],
    deps = ["//distribute/testing:backends"],
)

py_library(
    name = "target",
    srcs = ["target.py"],
    deps = [
        ":hardware",
        "//distribute/testing:backends",
        "//distribute/testing:workers",
    ],
)

py_library(
    name = "session",
    srcs = ["session.py"],
    deps = [
        ":target",
        "//distribute/testing:backends",
        "//third_party/py/absl_py",
        "//third_party/py/pytest",
    ],
)

py_library(
    name = "lines",
    srcs = ["lines.py"],
    deps = ["//third_party/py/coverage"],
)

py_library(
    name = "main",
    srcs = ["main.py"],
    deps = [
        ":hardware",
        ":session",
        ":target",
        "//distribute/cluster:import_path",
        "//third_party/py/pytest",
    ],
)

py_library(
    name = "worker",
    srcs = ["worker.py"],
    deps = [
        ":session",
        ":target",
        "//distribute/testing:workers",
        "//third_party/py/pytest",
    ],
)

py_library(
    name = "launch",
    srcs = ["launch.py"],
    deps = ["//distribute/cluster:launcher"],
)

py_library(
    name = "job",
    srcs = ["job.py"],
    runtime_deps = [":launch"],
    deps = [
        ":target",
        ":worker",
        "//distribute/cluster:terminal",
        "//third_party/py/pytest",
    ],
)

py_library(
    name = "jobs",
    srcs = ["jobs.py"],
    deps = [
        ":hardware",
        ":job",
        ":target",
        "//third_party/py/pytest",
    ],
)

cpu_test(
    name = "hardware_test",
    size = "small",
    tags = ["any_jax"],
    deps = [
        ":hardware",
        "//distribute/testing:backends",
        "//third_party/py/pytest",
    ],
)

cpu_test(
    name = "main_test",
    size = "medium",
    tags = ["any_jax"],
    runtime_deps = [
        ":jobs",
        ":main",
        "//third_party/py/jax",
    ],
    deps = ["//third_party/py/pytest"],
)
