"""pip, in a new environment outside the checkout and with no Bazel."""

import re
import sys
import zipfile

import pytest

from tools.bootstrap import site
from tools.integration import commands

ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": ""}
QUICK = {"CXXFLAGS": "-O0"}  # The wheel has the optimized kernels.


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    commands.run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def test_the_wheel_has_the_kernels_and_the_types_and_no_tests(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert names >= {
        *("distribute/py.typed", "distribute/__init__.pyi", "xla_py/py.typed"),
        *(f"xla_py/native/{name}/lib{name}.so" for name in ("collectives", "linalg")),
    }
    assert not [name for name in names if name.endswith(("_test.py", "BUILD", ".cc", ".h"))]


def test_auditwheel_confirms_the_tag(wheel):
    _, python, abi, platform = wheel.stem.rsplit("-", 3)
    assert (python, abi) == ("py3", "none")
    assert platform.startswith("manylinux_2_28_")
    report = commands.run(sys.executable, "-m", "auditwheel", "show", wheel)
    found = re.search(r'following platform tag: "manylinux_2_(\d+)_', " ".join(report.split()))
    assert int(found[1]) <= 28


@pytest.mark.parametrize("source", ["wheel", "folder", "git"])
def test_an_installed_package_trains_on_two_workers(source, wheel, programs, tmp_path):
    what = {"wheel": wheel, "folder": site.ROOT, "git": f"git+{site.ROOT.as_uri()}"}[source]
    commands.run(programs / "pip", "uninstall", "--yes", "xla-distribute", cwd=tmp_path)
    commands.run(programs / "pip", "install", "--no-compile", what, cwd=tmp_path, env=QUICK)
    launch = (programs / "distribute", "launch", "-n", "2", site.ROOT / "tools/testdata/train.py")
    output = commands.run(*launch, cwd=tmp_path, env=ON_THE_CPU)
    assert "worker 0 of 2: 2.00 -3.00" in output
    assert "worker 1 of 2: 2.00 -3.00" in output
    assert output.count("own collectives: True") == 2


def test_without_a_compiler_the_package_trains_and_doctor_says_why_it_is_slower(programs, tmp_path):
    commands.run(programs / "pip", "uninstall", "--yes", "xla-distribute", cwd=tmp_path)
    install = (programs / "pip", "install", "--no-compile", site.ROOT)
    commands.run(*install, cwd=tmp_path, env={"CXX": "absent++"})
    launch = (programs / "distribute", "launch", "-n", "2", site.ROOT / "tools/testdata/train.py")
    output = commands.run(*launch, cwd=tmp_path, env=ON_THE_CPU)
    assert "worker 1 of 2: 2.00 -3.00" in output
    assert output.count("own collectives: False") == 2
    report = commands.run(programs / "distribute", "doctor", cwd=tmp_path, env=ON_THE_CPU)
    assert "and absent++ was not on PATH" in " ".join(report.split())
