load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//:__subpackages__"])

py_library(
    name = "constants",
    srcs = ["constants.py"],
    deps = [
        ":graph",
        ":signatures",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "copies",
    srcs = ["copies.py"],
    deps = [
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "graph",
    srcs = ["graph.py"],
    deps = [
        "//third_party/py/jax",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "proof",
    srcs = ["proof.py"],
    deps = [
        ":constants",
        ":graph",
        ":signatures",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:jaxprs",
    ],
)

py_library(
    name = "signatures",
    srcs = ["signatures.py"],
    deps = [":graph"],
)

cpu_test(
    name = "proof_test",
    size = "small",
    deps = [
        ":proof",
        "//third_party/py/absl_py",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)
