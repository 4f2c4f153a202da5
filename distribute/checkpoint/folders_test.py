import contextlib
import itertools
import os
import pathlib
import shutil
from unittest import mock

from absl.testing import parameterized

from distribute.checkpoint import folders, manifest


class Killed(BaseException):
    pass


def save(directory, step, text, set_aside=()):
    partial = directory / folders.begin(directory, step, {}, set_aside)
    for name in "ab":
        (partial / "arrays" / name).write_text(text)
    files = ["arrays/a", "arrays/b"]
    manifest.write(partial, {"step": step, "run": "r", "entries": {}, "files": files})
    folders.commit(partial, step, "r", max_to_keep=1)


def newest(directory):
    step, folder = folders.complete(directory).popitem()
    return step, (folder / "arrays/a").read_text() + (folder / "arrays/b").read_text()


@contextlib.contextmanager
def killed_at(change):
    """Stops before that change to the file system, counting from zero."""
    count = itertools.count()

    def counted(real):
        def call(*args, **kwargs):
            if next(count) >= change:
                raise Killed
            return real(*args, **kwargs)

        return call

    names = "mkdir", "rename", "rmdir", "unlink"
    with mock.patch.multiple(os, **{name: counted(getattr(os, name)) for name in names}):
        yield


class FoldersTest(parameterized.TestCase):
    @parameterized.product(step=(9, 10), users_file=(False, True))
    def test_two_kills_at_any_points_leave_a_whole_checkpoint(self, step, users_file):
        directory = pathlib.Path(self.create_tempdir(), "run")
        outcomes = set()
        for changes in itertools.product(range(14), range(0, 20, 2)):
            shutil.rmtree(directory, ignore_errors=True)
            with mock.patch.object(os, "fsync"):
                save(directory, 9, "0")
                if users_file:
                    (directory / "step_9/notes").touch()
                last = newest(directory)
                for change, text in zip(changes, "12", strict=True):
                    with contextlib.suppress(Killed), killed_at(change):
                        save(directory, step, text)
                    self.assertIn(newest(directory), [last, (step, text * 2)])
                    outcomes.add(last := newest(directory))
                save(directory, 11, "3")
            left = [x for x in directory.glob("*/*") if x.parent.name != "step_11"]
            self.assertEqual(left, [directory / "step_9/notes"] * users_file)
        self.assertEqual(outcomes, {(9, "00"), (step, "11"), (step, "22")})

    def test_a_reader_finds_a_checkpoint_while_one_replaces_another(self):
        directory = pathlib.Path(self.create_tempdir())
        save(directory, 1, "1")

        def late(folder):
            patch.stop()
            save(directory, 2, "2")
            return folders.is_checkpoint(folder)

        (patch := mock.patch.object(folders, "is_checkpoint", late)).start()
        self.assertEqual(newest(directory), (2, "22"))

    def test_only_our_folders_are_touched_and_links_are_not_followed(self):
        directory, elsewhere = (pathlib.Path(self.create_tempdir()) for _ in range(2))
        save(elsewhere, 1, "1")
        (directory / "step_1").symlink_to(elsewhere / "step_1")
        others = ["best", "step_007", "step_1.txt", "step_x"]
        for name in others:
            (directory / name).mkdir()
        save(directory, 2, "")
        self.assertCountEqual(os.listdir(directory), [*others, "step_1", "step_2"])
        self.assertEqual(newest(elsewhere), (1, "11"))
