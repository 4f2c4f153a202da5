import subprocess
import sys

SCRIPT = """
import sys
sys.path += {path!r}
sys.path.append({hidden!r})
from distribute.cluster import launcher
sys.exit(launcher.launch({command!r}, num_workers=2))
"""


def launched(tmp_path, *command):
    """What a job prints whose launcher got its import path as Bazel's rules give it."""
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/greeting.py").write_text("print('hello')")
    script = tmp_path / "main.py"
    script.write_text(SCRIPT.format(path=sys.path, hidden=f"{tmp_path}/hidden", command=command))
    return subprocess.check_output([sys.executable, script], env={}, text=True, timeout=120)


def test_workers_import_what_the_launcher_can(tmp_path):
    assert "[worker 1] hello" in launched(tmp_path, sys.executable, "-c", "import greeting")


def test_the_standard_library_and_the_folder_of_the_script_are_not_passed_on(tmp_path):
    program = "import os; print(os.path.dirname(os.__file__), os.environ['PYTHONPATH'])"
    library, path = launched(tmp_path, sys.executable, "-c", program).split()[-2:]
    assert f"{tmp_path}/hidden" in path.split(":")
    assert not {library, str(tmp_path)} & set(path.split(":"))


def test_another_program_keeps_its_own_path(tmp_path):
    assert "[worker 1] unset" in launched(tmp_path, "/bin/sh", "-c", "echo ${PYTHONPATH-unset}")
