load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "chief_watchdog",
    srcs = ["chief_watchdog.py"],
    deps = [
        ":diagnosis",
        ":progress",
        ":time_split",
        ":watchdog",
    ],
)

py_library(
    name = "diagnosis",
    srcs = ["diagnosis.py"],
    deps = [":progress"],
)

py_library(
    name = "effort",
    srcs = ["effort.py"],
    deps = ["//third_party/py/psutil"],
)

py_library(
    name = "job",
    srcs = ["job.py"],
    deps = [
        ":diagnosis",
        ":ledger",
        ":progress",
        ":store",
        ":time_split",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "ledger",
    srcs = ["ledger.py"],
    deps = [
        ":diagnosis",
        ":store",
    ],
)

py_library(
    name = "membership",
    srcs = ["membership.py"],
    deps = [
        ":chief_watchdog",
        ":job",
        ":network",
        ":progress",
        ":runtime",
        ":store",
        ":tls",
        ":watchdog",
        ":worker_watchdog",
        "//third_party/py/jax",
        "//xla_py:versions",
    ],
)

py_library(
    name = "network",
    srcs = ["network.py"],
    deps = ["//third_party/py/psutil"],
)

py_library(
    name = "plain_jax",
    srcs = ["plain_jax.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "profile",
    srcs = ["profile.py"],
    deps = [
        ":job",
        ":profile_request",
        ":time_split",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "profile_request",
    srcs = ["profile_request.py"],
)

py_library(
    name = "progress",
    srcs = ["progress.py"],
    deps = [
        ":effort",
        ":plain_jax",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "relay",
    srcs = ["relay.py"],
    deps = [":network"],
)

py_library(
    name = "runtime",
    srcs = ["runtime.py"],
    deps = [
        ":network",
        ":relay",
        "//third_party/py/jax",
        "//third_party/py/jaxlib",
        "//third_party/py/numpy",
        "//xla_py/native:loader",
    ],
)

py_library(
    name = "store",
    srcs = ["store.py"],
    deps = [
        ":progress",
        ":time_split",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "time_split",
    srcs = ["time_split.py"],
)

py_library(
    name = "tls",
    srcs = ["tls.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "watchdog",
    srcs = ["watchdog.py"],
    deps = [
        ":progress",
        ":tls",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "worker_watchdog",
    srcs = ["worker_watchdog.py"],
    deps = [
        ":diagnosis",
        ":progress",
        ":watchdog",
    ],
)

cpu_test(
    name = "diagnosis_test",
    size = "small",
    deps = [
        ":diagnosis",
        ":progress",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "effort_test",
    size = "small",
    deps = [":effort"],
)

cpu_test(
    name = "job_test",
    size = "small",
    deps = [
        ":job",
        ":store",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "network_test",
    size = "small",
    deps = [
        ":network",
        "//third_party/py/absl_py",
    ],
)

cpu_test(
    name = "plain_jax_test",
    size = "small",
    deps = [":plain_jax"],
)

cpu_test(
    name = "time_split_test",
    size = "small",
    tags = ["any_jax"],
    deps = [
        ":time_split",
        "//third_party/py/absl_py",
    ],
)
