"""A dtensor_test of NAME.py that needs no accelerator and no twin. checkout.py mirrors it."""

load(":dtensor_test.bzl", "dtensor_test")

def cpu_test(name, **kwargs):
    dtensor_test(
        name = name,
        srcs = [name + ".py"],
        disable = {"gpu": "needs no accelerator", "tpu": "needs no accelerator"},
        disable_tfrt = {"cpu": "needs no second runtime"},
        **kwargs
    )
