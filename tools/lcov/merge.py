"""Merges line coverage, in place of the Java tool that Bazel would download from GitHub.

Bazel calls it on each test's folder of results, and then on the list of all tests' reports.
"""

import argparse
import collections
import gzip
import json
import pathlib
from collections.abc import Iterator, Sequence


def _hits(path: pathlib.Path) -> Iterator[tuple[str, int, int]]:
    """(source, line, count) from a file of lcov's or of gcov's."""
    if path.name.endswith(".gcov.json.gz"):
        for file in json.loads(gzip.decompress(path.read_bytes()))["files"]:
            yield from ((file["file"], row["line_number"], row["count"]) for row in file["lines"])
    elif path.suffix == ".dat":
        source = ""
        for row in path.read_text().splitlines():
            kind, _, value = row.partition(":")
            if kind == "SF":
                source = value
            elif kind == "DA":
                line, count = value.split(",")[:2]
                yield source, int(line), int(count)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coverage_dir", "reports_file", "source_file_manifest", "output_file"):
        parser.add_argument(f"--{name}", type=pathlib.Path)
    args, _ = parser.parse_known_args(argv)
    if args.reports_file:
        paths = list(map(pathlib.Path, args.reports_file.read_text().splitlines()))
    else:
        paths = list(args.coverage_dir.rglob("*"))
    sources: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for path in paths:
        for source, line, count in _hits(path):
            sources[source][line] += count
    names = set(sources)
    if args.source_file_manifest:
        names &= set(args.source_file_manifest.read_text().splitlines())
    with args.output_file.open("w") as output:
        for name in sorted(names):
            counts = sources[name]
            rows = [f"DA:{line},{counts[line]}" for line in sorted(counts)]
            totals = f"LH:{sum(map(bool, counts.values()))}", f"LF:{len(counts)}"
            print(f"SF:{name}", *rows, *totals, "end_of_record", sep="\n", file=output)


if __name__ == "__main__":
    main()
