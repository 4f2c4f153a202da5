"""Plain pytest on a small checkout."""

import subprocess
import sys

import pytest

BUILD = """
load("//:build_defs.bzl", "dtensor_test")
cpu_test(name = "one_test", devices = 3)
dtensor_test(name = "two_test", srcs = ["two_test.py"], workers = 2, env = {"COLOUR": "red"})
dtensor_test(name = "slow_test", srcs = ["slow_test.py"], tags = ["manual"],
             disable_tfrt = {"cpu": "too slow"})
"""
CASES = {
    "one": "assert os.environ['JAX_NUM_CPU_DEVICES'] == '3'",
    "two": "assert os.environ['COLOUR'] == 'red' and os.environ['TF_CONFIG'].count('127.0') == 2",
    "slow": "raise ValueError('it ran')",
}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "BUILD").write_text(BUILD)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -ra -p tools.testing.checkout")
    for name, body in CASES.items():
        (tmp_path / f"{name}_test.py").write_text(f"import os\ndef test_{name}(): {body}")

    def run(*args):
        command = [sys.executable, "-m", "pytest", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    return run


def test_each_file_gets_what_its_rule_declares(run):
    output = run()
    assert "2 passed, 1 skipped" in output
    assert "tagged manual" in output


def test_a_manual_test_runs_when_it_is_named(run):
    assert "ValueError: it ran" in run("slow_test.py")


def test_a_disabled_twin_is_skipped(run):
    output = run("--backend=cpu_tfrt")
    assert "1 passed, 2 skipped" in output
    assert "disables this backend: too slow" in output
