"""`distribute launch` as a user runs it. These workers import no JAX."""

import json
import os
import pathlib
import pty
import signal
import subprocess
import sys
import textwrap
import time

import psutil
from absl.testing import parameterized

LAUNCH = [sys.executable, "-m", "distribute.cli.main", "launch"]
PRELUDE = """
import json, os, signal, subprocess, sys, time
config = json.loads(os.environ["TF_CONFIG"])
me, size = config["task"]["index"], len(config["cluster"]["worker"])
def say(value):
    os.write(1, json.dumps(value).encode() + b"\\n")
"""


def said(line):
    return json.loads(line.removeprefix("[worker 1] ").removeprefix("[worker 2] "))


def ends(process):
    """Whether a process ends. Nobody may be there to collect an orphan's status."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    process.kill()
    return False


class LaunchTest(parameterized.TestCase):
    def start(self, options, program, *args, env=(), stdout=subprocess.PIPE):
        script = self.create_tempfile("my script.py", PRELUDE + textwrap.dedent(program))
        process = subprocess.Popen(
            [*LAUNCH, *options.split(), script.full_path, *args],
            env=os.environ | dict(env),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            # A signal that the test's own parent ignores would stay ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.enter_context(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process, status=0):
        out, errors = process.communicate(timeout=60)
        self.assertEqual(process.returncode, status, errors)
        return (out or "").splitlines(), errors

    def hear(self, process, count=2):
        return [said(process.stdout.readline()) for _ in range(count)]

    def test_arguments_stay_text(self):
        args = ["$HOME; `id`", "", "-n", "9", "--", "--help", "two\nlines", "é*"]
        lines, _ = self.finish(self.start("-n 2", "say(sys.argv[1:])", *args))
        self.assertEqual(list(map(said, lines)), [args, args])

    def test_a_module_or_a_program(self):
        for words, text in [(["-m", "platform"], "Linux"), (["echo", "-n", "a  b"], "a  b")]:
            self.assertIn(text, subprocess.check_output([*LAUNCH, "-n", "1", *words], text=True))

    def test_a_program_in_the_current_folder(self):
        program = pathlib.Path(self.create_tempfile("train", "#!/bin/sh\necho ran").full_path)
        program.chmod(0o755)
        output = subprocess.check_output([*LAUNCH, "-n", "1", "train"], cwd=program.parent)
        self.assertEqual(output, b"ran\n")

    def test_a_log_on_a_full_disk_does_not_end_the_job(self):
        logs = pathlib.Path(self.create_tempdir().full_path)
        (logs / "worker-0.log").symlink_to("/dev/full")
        lines, errors = self.finish(self.start(f"-n 1 --log-dir {logs}", "say(1); say(2)"))
        self.assertEqual(lines, ["1", "2"])
        self.assertIn("any more: No space left on device", errors)

    def test_suspending_the_launcher_suspends_the_workers(self):
        done = pathlib.Path(self.create_tempdir().full_path, "done")
        program = "say(os.getpid())\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.01)"
        process = self.start("-n 2", program, str(done))
        family = [psutil.Process(pid) for pid in (process.pid, *self.hear(process))]
        process.send_signal(signal.SIGTSTP)
        deadline = time.monotonic() + 60
        while any(member.status() != psutil.STATUS_STOPPED for member in family):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
        done.touch()
        process.send_signal(signal.SIGCONT)
        self.finish(process)

    def test_each_worker_has_its_own_cores_and_gpus(self):
        program = "say([me, os.environ['CUDA_VISIBLE_DEVICES'], list(os.sched_getaffinity(0))])"
        env = {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
        lines, _ = self.finish(self.start("-n 2", program, env=env))
        _, gpus, cores = zip(*sorted(map(said, lines)), strict=True)
        self.assertEqual(gpus, ("4,5", "6,7"))
        available = os.sched_getaffinity(0)
        self.assertEqual(set(cores[0]).isdisjoint(cores[1]), len(available) > 1)
        lines, _ = self.finish(self.start("-n 2 --no-pin", program, env=env))
        self.assertEqual([set(said(line)[2]) for line in lines], [available] * 2)
        _, errors = self.finish(self.start("-n 5", program, env=env), 2)
        self.assertIn("5 workers need a GPU each, but this host has 4", errors)

    def test_jobs_at_once_share_no_port_and_no_id(self):
        program = "say([*config['cluster']['worker'], os.environ['DISTRIBUTE_JOB_ID']])\n"
        jobs = []
        for _ in range(2):
            jobs.append(self.hear(self.start("-n 2", program + "time.sleep(60)"))[0])
        self.assertLen({*jobs[0], *jobs[1]}, 6)
        self.assertStartsWith(jobs[0][0], "127.0.0.1:")

    def test_several_hosts(self):
        options = "-n 2 --hosts n[09-10] --host-index 1"
        lines, _ = self.finish(self.start(f"{options} --port 7000", "say(config)"))
        configs = [json.loads(line.partition("] ")[2]) for line in sorted(lines)]
        self.assertEqual([config["task"]["index"] for config in configs], [2, 3])
        workers = ["n09:7000", "n09:7001", "n10:7000", "n10:7001"]
        self.assertEqual(configs[0]["cluster"], {"worker": workers})
        clusters = set()
        for job in "aab":
            lines, _ = self.finish(
                self.start(f"{options} --job-id {job}", "say(config['cluster'])")
            )
            clusters.add(lines[0].partition("] ")[2])
        self.assertLen(clusters, 2)

    def test_in_a_slurm_step(self):
        step = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_NODES": "2"}
        program = "say(os.environ['DISTRIBUTE_JOB_ID'])"
        result = self.finish(self.start("-n 1 --hosts a,b --host-index 0", program, env=step))
        self.assertEqual(result, (['"7"'], ""))
        _, errors = self.finish(self.start("-n 1", program, env=step))
        self.assertIn("without --hosts the workers of this host train on their own", errors)

    def test_lines_stay_whole_and_are_logged(self):
        logs = pathlib.Path(self.create_tempdir("logs"))
        program = """
            for _ in range(300):
                os.write(1, b"%d" % me * 700)
                os.write(1, b"\\n")
            os.write(1, b"no end")
        """
        lines, _ = self.finish(self.start(f"-n 2 --log-dir {logs}", program))
        expected = ["0" * 700, "[worker 1] " + "1" * 700] * 300 + ["no end", "[worker 1] no end"]
        self.assertCountEqual(lines, expected)
        self.assertEqual((logs / "worker-1.log").read_text(), ("1" * 700 + "\n") * 300 + "no end")

    def test_only_the_chief_has_the_terminal(self):
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        self.finish(self.start("-n 2", "assert os.isatty(1) == (me == 0)", stdout=terminal))

    def test_a_failure_ends_even_a_worker_that_ignores_signals(self):
        ready = os.path.join(self.create_tempdir("marks"), "ready")
        program = """
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while me and not os.path.exists(sys.argv[1]):
                time.sleep(0.01)
            open(sys.argv[1], "w").close()
            sys.exit(7) if me else time.sleep(600)
        """
        _, errors = self.finish(self.start("-n 2 --grace-seconds 0.2", program, ready), 7)
        self.assertIn("worker 0 did not stop, so it is killed", errors)
        self.assertIn("worker 1 exited with status 7", errors)

    def test_signals_are_passed_on_and_end_in_sigkill(self):
        program = """
            for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: say(number))
            say(0)
            time.sleep(600)
        """
        process = self.start("-n 2 --max-restarts 5 --grace-seconds 2", program)
        self.hear(process)
        for number in (signal.SIGUSR1, signal.SIGTERM):
            process.send_signal(number)
            self.assertEqual(self.hear(process), [number] * 2)
        _, errors = self.finish(process, 137)
        self.assertNotIn("restart", errors)

    @parameterized.parameters(False, True)
    def test_sigterm_reaches_the_program_and_spares_its_loaders(self, under_a_shell):
        program = """
            loader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            say(0)
            signal.sigwait([signal.SIGTERM])
            say(loader.communicate(b"a batch")[0].decode())
        """
        wrapper = self.create_tempfile(content=f'trap : TERM; "{sys.executable}" "$1"; exit $?')
        process = self.start("-n 2" + f" sh {wrapper.full_path}" * under_a_shell, program)
        self.hear(process)
        process.terminate()
        self.assertEqual(list(map(said, self.finish(process)[0])), ["a batch"] * 2)

    def test_a_second_interrupt_does_not_wait(self):
        program = "signal.signal(signal.SIGINT, lambda *_: say(1)); say(0); time.sleep(600)"
        process = self.start("-n 2 --grace-seconds 600", program)
        for _ in range(2):
            self.hear(process)
            process.send_signal(signal.SIGINT)
        self.finish(process, 137)

    @parameterized.parameters(signal.SIGKILL, signal.SIGTERM)
    def test_no_orphans(self, number):
        process = self.start("-n 2", "subprocess.Popen(['sleep', '600']); say(0); time.sleep(600)")
        self.hear(process)
        family = psutil.Process(process.pid).children(recursive=True)
        self.assertGreaterEqual(len(family), 4)
        process.send_signal(number)
        self.assertEqual([member for member in family if not ends(member)], [])

    @parameterized.parameters(
        ("--max-restarts 3", [3, 3, 3], 0),
        ("--max-restarts 3 --min-workers 2", [3, 2, 2], 0),
        ("--max-restarts 1", [3, 3], 5),
    )
    def test_restarts(self, options, sizes, status):
        program = """
            restarts = int(os.environ["DISTRIBUTE_RESTART_COUNT"])
            if me == 0:
                say(size)
                sys.exit(5 if restarts < 2 else 0)
        """
        lines, _ = self.finish(self.start(f"-n 3 {options}", program), status)
        self.assertEqual(list(map(said, lines)), sizes)
