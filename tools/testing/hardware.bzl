"""Asks the test runner's own code which accelerators this host has."""

load("//tools/python:interpreters.bzl", "run_module")

_SETTING = "DISTRIBUTE_HARDWARE"
_MODES = ["detect", "cuda", "tpu", "simulate"]

def _hardware_impl(ctx):
    mode = ctx.os.environ.get(_SETTING) or "detect"
    if mode not in _MODES:
        fail("{} is '{}'. Set it to one of {}.".format(_SETTING, mode, ", ".join(_MODES)))
    backends = run_module(ctx, "tools.testing.describe_hardware")
    ctx.file("BUILD")
    ctx.file("hardware.bzl", "HARDWARE = struct(mode = {}, backends = {})\n".format(repr(mode), backends))

hardware = repository_rule(
    doc = "HARDWARE.backends gives each backend's `platform`, `tags` and `max_workers` here.",
    implementation = _hardware_impl,
    environ = [_SETTING, "CUDA_VISIBLE_DEVICES"],
    # Looked at again by each new server, since one home folder may serve many hosts.
    local = True,
)
