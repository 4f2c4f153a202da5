import contextlib
import io
import subprocess
import sys

from absl.testing import parameterized

from distribute.cli import main


def run(words):
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            status = main.main(words.split())
        except SystemExit as exit:
            status = exit.code
    return status, out.getvalue(), errors.getvalue()


class MainTest(parameterized.TestCase):
    @parameterized.parameters("", "launch", "doctor", "checkpoint")
    def test_help_has_examples(self, command):
        status, out, _ = run(f"{command} --help")
        self.assertEqual(status, 0)
        self.assertRegex(out, rf"(?i)examples:\n +distribute {command}")

    @parameterized.parameters(
        ("lunch", "invalid choice: 'lunch'"),
        ("launch true", "required: -n"),
        ("launch -n two true", "invalid int value: 'two'"),
        ("launch -n 0 true", "from 1 to 1024, not 0"),
        ("launch -n 999999999 true", "from 1 to 1024"),
        ("launch -n 2", "Name a script"),
        ("launch -n 2 -m", "Name a script"),
        ("launch -n 2 no_such.py", "no script or program called 'no_such.py'"),
        ("launch -n 2 --max-restart 1 true", "unrecognized arguments: --max-restart"),
        ("launch -n 2 --min-workers 1 true", "--min-workers needs --max-restarts"),
        ("launch -n 2 --max-restarts 1 --min-workers 3 true", "from 1 to 2, not 3"),
        ("launch -n 2 --grace-seconds nan true", "grace period"),
        ("launch -n 2 --port 70000 true", "port must be"),
        ("launch -n 2 --hosts n[0-999999999] true", "over 1,000,000 hosts"),
        ("launch -n 2 --hosts ::1,::1 --host-index 0 true", "listed twice"),
        ("launch -n 2 --hosts a:4,b:4 true", "names alone"),
        ("launch -n 2 --hosts a,a --host-index 0 true", "listed twice"),
        ("launch -n 2 --hosts a,b --host-index 2 true", "host index must be from 0 to 1"),
        ("launch -n 2 --hosts 127.0.0.1,127.0.0.2 true", "Give --host-index"),
        ("launch -n 2 --log-dir /dev/null/logs true", "Not a directory"),
        ("launch -n 2 --profile-steps 1-5 true", "needs --profile"),
        ("launch -n 2 --profile p --profile-steps 9-1 true", "FIRST-LAST"),
    )
    def test_a_mistake_is_one_line(self, words, message):
        status, out, errors = run(words)
        self.assertEqual((status, out, errors.count("\n")), (2, "", 1))
        self.assertIn(message, errors)

    def test_the_launcher_imports_no_jax(self):
        check = "import sys, distribute.cli.launch; sys.exit('jax' in sys.modules)"
        subprocess.run([sys.executable, "-c", check], check=True)
