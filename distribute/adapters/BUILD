load("//:build_defs.bzl", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//distribute:above_dtensor"])

# This brings all four libraries. For one, depend on its adapter and import that module.
py_library(
    name = "adapters",
    srcs = ["__init__.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":equinox_model",
        ":keras_model",
        ":linen_model",
        ":model",
        ":nnx_model",
        "//third_party/py/lazy_loader",
    ],
)

py_library(
    name = "equinox_model",
    srcs = ["equinox_model.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":model",
        ":rows",
        "//third_party/py/equinox",
        "//third_party/py/jax",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "keras_model",
    srcs = ["keras_model.py"],
    visibility = ["//visibility:public"],
    # Keras imports it through jax, which since 0.12 does not require it.
    runtime_deps = ["//third_party/py/scipy"],
    deps = [
        ":model",
        ":rows",
        "//third_party/py/jax",
        "//third_party/py/keras",
        "//xla_py/rows:copies",
    ],
)

py_library(
    name = "linen_model",
    srcs = ["linen_model.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":model",
        ":rows",
        "//third_party/py/flax",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "model",
    srcs = ["model.py"],
    deps = [
        ":rows",
        "//distribute:trees",
        "//distribute/training:random_stream",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:frames",
    ],
)

py_library(
    name = "nnx_model",
    srcs = ["nnx_model.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":model",
        ":rows",
        "//third_party/py/flax",
        "//third_party/py/jax",
    ],
)

py_library(
    name = "nnx_support",
    testonly = True,
    srcs = ["testdata/nnx_support.py"],
    deps = [
        "//third_party/py/flax",
        "//third_party/py/jax",
        "//third_party/py/pytest",
    ],
)

py_library(
    name = "rows",
    srcs = ["rows.py"],
    deps = [
        "//distribute:combining",
        "//distribute:scopes",
        "//distribute/training:random_stream",
        "//distribute/training:statistics",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/rows:proof",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

cpu_test(
    name = "model_test",
    devices = 2,
    env = {
        "DISTRIBUTE_TEST_QUICK_COMPILE": "0",
        "KERAS_BACKEND": "jax",
    },
    deps = [
        ":adapters",
        ":nnx_support",
        "//distribute",
        "//distribute/testing",
        "//third_party/py/absl_py",
        "//third_party/py/equinox",
        "//third_party/py/flax",
        "//third_party/py/jax",
        "//third_party/py/keras",
        "//third_party/py/numpy",
    ],
)
