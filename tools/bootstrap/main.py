"""The first call of tools/bazel: fills a folder with a link to Bazel and the options it needs."""

from __future__ import annotations

import pathlib
import shlex
import sys

from tools.bootstrap import binary, rule_sets, site


def set_up(folder: pathlib.Path) -> None:
    bazel = binary.provide()
    lines = [f"startup {shlex.quote(option)}\n" for option in binary.startup_options(bazel)]
    # The sandbox's own /tmp would hide a cache, a checkout, a Python or a library that lies there.
    lines.append("common --sandbox_add_mount_pair=/tmp\n")
    major = binary.series(binary.version_of(bazel) or binary.wanted())[0]
    lines += [f"common {shlex.quote(option)}\n" for option in rule_sets.options(major)]
    with site.locked(folder):
        folder.mkdir(exist_ok=True)
        # Each file is swapped in whole, because another call may be reading it.
        (folder / "new").unlink(missing_ok=True)
        (folder / "new").symlink_to(bazel)
        (folder / "new").replace(folder / "bazel")
        (folder / "new").write_text("".join(lines))
        (folder / "new").replace(folder / "bazelrc")


if __name__ == "__main__":
    try:
        set_up(pathlib.Path(sys.argv[1]))
    except site.SetupError as error:
        sys.exit(f"tools/bazel: {error}")
