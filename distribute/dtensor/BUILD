load("//:build_defs.bzl", "ALL_BACKENDS", "dtensor_test", "py_library")
load("//tools/testing:cpu_test.bzl", "cpu_test")

package(default_visibility = ["//distribute:outside_xla_py"])

py_library(
    name = "dtensor",
    srcs = ["__init__.py"],
    visibility = ["//visibility:public"],
    deps = [
        ":arrays",
        ":dataset",
        ":dvariable",
        ":layout",
        ":mesh",
        ":runtime",
        "//third_party/py/lazy_loader",
    ],
)

py_library(
    name = "agreement",
    srcs = ["agreement.py"],
    deps = [
        ":layout",
        ":mesh",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/cluster:job",
        "//xla_py/collectives:group",
        "//xla_py/collectives:ops",
        "//xla_py/replicas:pieces",
        "//xla_py/replicas:runner",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "arrays",
    srcs = ["arrays.py"],
    deps = [
        ":agreement",
        ":layout",
        ":mesh",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:compiled_function",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "dataset",
    srcs = ["dataset.py"],
    deps = [
        ":agreement",
        ":arrays",
        ":host_batch",
        ":layout",
        ":mesh",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py:prefetch",
    ],
)

py_library(
    name = "device_names",
    srcs = ["device_names.py"],
    deps = [
        "//third_party/py/jax",
        "//xla_py:backends",
    ],
)

py_library(
    name = "dvariable",
    srcs = ["dvariable.py"],
    deps = [
        ":agreement",
        ":arrays",
        ":layout",
        ":mesh",
        ":operators",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/collectives:ops",
        "//xla_py/tracing:cells",
        "//xla_py/tracing:frames",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "host_batch",
    srcs = ["host_batch.py"],
    deps = [
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:placement",
    ],
)

py_library(
    name = "layout",
    srcs = ["layout.py"],
    deps = [
        ":device_names",
        ":mesh",
        ":pictures",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "mesh",
    srcs = ["mesh.py"],
    deps = [
        ":device_names",
        ":pictures",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)

py_library(
    name = "operators",
    srcs = ["operators.py"],
    deps = ["//third_party/py/jax"],
)

py_library(
    name = "pictures",
    srcs = ["pictures.py"],
    deps = ["//third_party/py/numpy"],
)

py_library(
    name = "runtime",
    srcs = ["runtime.py"],
    deps = [
        ":agreement",
        ":device_names",
        ":mesh",
        "//distribute/cluster:bootstrap",
        "//distribute/cluster:dtensor_env",
        "//distribute/cluster:roles",
        "//third_party/py/jax",
        "//xla_py:backends",
        "//xla_py:tuning",
    ],
)

dtensor_test(
    name = "arrays_test",
    size = "small",
    srcs = ["arrays_test.py"],
    additional_backends = [
        "2gpus",
        "tpu_v4_2x2",
    ],
    devices = 4,
    disable_tfrt = {backend: "needs no second runtime" for backend in ALL_BACKENDS},
    deps = [
        ":dtensor",
        "//distribute/testing:backends",
        "//distribute/testing:case",
        "//third_party/py/jax",
        "//third_party/py/numpy",
        "//xla_py/tracing:compiled_function",
    ],
)

cpu_test(
    name = "layout_test",
    size = "small",
    devices = 6,
    deps = [
        ":dtensor",
        "//distribute/testing:backends",
        "//distribute/testing:case",
        "//third_party/py/jax",
        "//third_party/py/numpy",
    ],
)
