"""What a manager does to its directory: any name, one job, and only its own files."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
from absl.testing import parameterized

import distribute
from distribute import testing
from distribute.checkpoint import claims, manifest, storage

VERSION_1 = pathlib.Path(__file__).parent / "testdata/version_1"
# Claims the directory, leaves a forked child behind, and lives until its input closes.
OTHER_JOB = """
import os, pathlib, sys
from distribute.checkpoint import claims
claim = claims.take(pathlib.Path(sys.argv[1]))
if not os.fork():
    print("claimed", flush=True)
sys.stdin.read()
"""


def model(size=2):
    with distribute.MirroredStrategy().scope():
        return {"w": distribute.Variable(np.zeros(size, np.float32))}


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("the user's")
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Case(testing.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.directory = self.root / "run"

    def save(self, state, *steps, resume=False, **options):
        with distribute.CheckpointManager(self.directory, state, **options) as manager:
            if resume:
                manager.restore()
            for step in steps:
                state["w"].assign(np.full(state["w"].shape, step, np.float32))
                manager.save(step)
        return manager.steps()

    def assert_restores(self, step):
        state = model()
        self.assertEqual(distribute.CheckpointManager(self.directory, state).restore(), step)
        self.assertAllEqual(state["w"].numpy(), [step] * 2)


class NamesTest(Case):
    @parameterized.parameters("hidden=[64, 64]", "a\\b", "*?{x}|", "x.__lock", "\udcff\n")
    def test_any_name_works(self, name):
        self.directory = self.root / name / "run"
        self.save(model(), 1)
        self.assert_restores(1)
        self.assertEqual(os.listdir(self.root), [name])

    @parameterized.parameters("[1]", "a\\b")
    def test_what_the_first_release_wrote_under_such_a_name_opens(self, name):
        self.directory = self.root / name
        folder = (
            shutil.copytree(VERSION_1, self.directory, copy_function=shutil.copyfile) / "step_1"
        )
        shutil.rmtree(folder / "arrays/d")
        (folder / "arrays/manifest.ocdbt").unlink()
        if "\\" in name:
            for attempt, time in [("aa", 1), ("bb", 2), ("cc", 2**32)]:
                (self.root / f"a/b/step_1.{attempt}.partial/arrays").mkdir(parents=True)
                os.utime(self.root / f"a/b/step_1.{attempt}.partial", (time, time))
            for part in list(folder.glob("arrays/ocdbt.*")):
                part.rename(self.root / "a/b/step_1.bb.partial/arrays" / part.name)
        saved = json.loads((folder / "manifest.json").read_text())
        manifest.write(folder, saved | {"files": manifest.seal(folder, folder / "arrays")})
        before = contents(self.root)
        state = {"params/w": model((4, 3))["w"]}
        self.assertEqual(distribute.CheckpointManager(self.directory, state).restore(), 1)
        self.assertAllEqual(state["params/w"].numpy(), np.arange(12).reshape(4, 3))
        self.assertEqual(contents(self.root), before)

    def test_a_save_whose_arrays_do_not_open_fails(self):
        self.save(state := model(), 1)
        with (
            mock.patch.object(storage, "own_part", lambda x: shutil.rmtree(x / "arrays") or x),
            mock.patch.object(storage, "join_parts"),
            self.assertRaisesRegex(OSError, "Saving step 2 .* the array w cannot be read"),
        ):
            self.save(state, 2, max_to_keep=1)
        self.assert_restores(1)

    def test_a_restore_passes_over_arrays_that_do_not_open(self):
        self.save(model(), 1, 2)
        folder = self.directory / "step_2"
        (folder / "arrays/manifest.ocdbt").write_text("not an index")
        files = manifest.seal(folder, folder / "arrays")
        manifest.write(folder, manifest.read(folder) | {"files": files})
        with self.assertLogs("absl", "WARNING"):
            self.assert_restores(1)

    def test_a_folder_that_cannot_be_written_is_noticed_at_once(self):
        for directory in ("/proc/runs/a", write(self.root / "file") / "run"):
            with self.assertRaises(OSError):
                distribute.CheckpointManager(directory, model())
        self.save(model(), 1)
        # The superuser may write anywhere, whatever the mode.
        with mock.patch("tempfile.TemporaryFile", side_effect=PermissionError(13, "Denied")):
            self.assert_restores(1)
            with self.assertRaisesRegex(PermissionError, "Cannot save checkpoints in .*run"):
                distribute.CheckpointManager(self.directory, model()).save(2, every=1000)


class ClaimsTest(Case):
    def test_a_second_job_is_refused_until_the_first_is_dead(self):
        self.save(model(), 1)
        other = subprocess.Popen(
            [sys.executable, "-c", OTHER_JOB, self.directory],
            env={"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.enter_context(other)
        self.assertEqual(other.stdout.readline(), b"claimed\n")
        before = contents(self.root)
        self.assert_restores(1)
        with distribute.CheckpointManager(self.directory, model()) as manager:
            with self.assertRaisesRegex(OSError, f"Another job .process {other.pid} on "):
                manager.save(2, every=1000)
            self.assertEqual(contents(self.root), before)
            other.kill()
            other.wait()
            manager.save(2)
            self.assertIn(claims.FILE, os.listdir(self.directory))
        self.assertCountEqual(os.listdir(self.directory), ["step_1", "step_2"])

    def test_managers_of_one_job_take_turns(self):
        state = model()
        managers = [distribute.CheckpointManager(self.directory, state) for _ in range(2)]
        for step in range(6):
            managers[step % 2].save(step)
        for manager in managers:
            manager.close()
        self.assertCountEqual(os.listdir(self.directory), ["step_3", "step_4", "step_5"])


class OwnershipTest(Case):
    def test_files_of_others_stay_where_they_are(self):
        names = ["step_1/model.pt", "step_10/samples.txt", "step_99/manifest.json", "step_3"]
        names += ["step_4.deleted/x", "step_5.ab.partial/x", "step_6.replaced/x"]
        theirs = [write(self.directory / name) for name in names]
        state = model()
        self.assertEqual(self.save(state, 3, 10, 10, 20, max_to_keep=None), [3, 10, 20])
        theirs += [write(self.directory / "step_20" / name) for name in ("notes", "arrays/d/x")]
        self.assertEqual(self.save(state, 20), [3, 10, 20])
        self.assert_restores(20)
        self.assertEqual(self.save(state, 30, max_to_keep=1), [30])
        self.assertEqual([path.read_text() for path in theirs], ["the user's"] * len(theirs))

    def test_a_folder_of_samples_is_no_checkpoint(self):
        write(self.directory / "step_7/samples.txt")
        self.assertEqual(self.save(model(), 1, resume=True), [1])

    @parameterized.parameters(2, 5)
    def test_another_runs_checkpoints_stay(self, size):
        self.save(model(size), 1, 2)
        self.assertEqual(self.save(model(), 2, 10, 20, max_to_keep=1), [1, 20])
        self.assertEqual(manifest.read(self.directory / "step_2.set-aside")["step"], 2)
        self.assertEqual(self.save(model(), 30, resume=True, max_to_keep=1), [1, 30])

    def test_a_checkpoint_that_holds_more_is_neither_replaced_nor_deleted(self):
        self.save(model() | {"moments": model()}, 2)
        with self.assertRaisesRegex(ValueError, r"step_2 holds \['moments/w'\], which this state"):
            self.save(model(), 2, resume=True)
        self.assertEqual(self.save(model(), 3, 4, resume=True, max_to_keep=1), [2, 4])
        whole = distribute.CheckpointManager(self.directory, model() | {"moments": model()})
        self.assertEqual(whole.restore(2), 2)

    @parameterized.product(latest=[[], [10]], reads_best=[False, True])
    def test_a_restart_sets_aside_what_is_ahead_in_its_other_directories(self, latest, reads_best):
        self.save(model(), 16)
        with distribute.CheckpointManager(self.root / "latest", model()) as manager:
            for step in latest:
                manager.save(step)
        state = model()
        if reads_best:
            distribute.CheckpointManager(self.directory, state).restore()
        distribute.CheckpointManager(self.root / "latest", state).restore()
        self.assertEqual(self.save(state, 12, 14, max_to_keep=1), [14])
        self.assertEqual(manifest.read(self.directory / "step_16.set-aside")["step"], 16)
        with self.assertRaisesRegex(ValueError, "already holds step 14"):
            self.save(state, 13)

    def test_a_run_that_resumes_from_the_first_release_prunes_its_old_checkpoints(self):
        self.save(model(5), 1)
        self.save(model(), 2, 3)
        for folder in self.directory.iterdir():
            saved = manifest.read(folder)
            del saved["run"]
            manifest.write(folder, saved)
        self.assertEqual(self.save(model(), 4, resume=True, max_to_keep=2), [1, 3, 4])
