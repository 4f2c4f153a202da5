"""The targets that dtensor_test declared, read from `bazel query`, and their table by backend."""

import dataclasses
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from tools.testing import shards


@dataclasses.dataclass(frozen=True)
class Declared:
    """One target. `suite` is the label of its dtensor_test, and `column` the end of its name."""

    suite: str
    column: str
    tags: list[str]
    args: list[str]
    env: dict[str, str]
    timeout: str
    shards: int


def query(patterns: Sequence[str]) -> list[str]:
    """The arguments of `bazel query`, whose output `read` takes."""
    tests = "attr(tags, '[\\[ ]backend=', $all + labels(tests, kind(test_suite, $all)))"
    return [
        "--output=xml",
        "--xml:default_values",
        f"let all = set({' '.join(patterns)}) in {tests}",
    ]


def _values(rule: ElementTree.Element, attribute: str) -> list[str]:
    return [each.attrib["value"] for each in rule.iterfind(f"*[@name='{attribute}']//string")]


def read(xml: str) -> Iterator[Declared]:
    for rule in ElementTree.fromstring(xml).iter("rule"):
        pairs, tags = _values(rule, "env"), _values(rule, "tags")
        env = dict(zip(pairs[::2], (text.replace("$$", "$") for text in pairs[1::2]), strict=True))
        column = env["DISTRIBUTE_TEST_BACKEND"]
        column += "" if rule.attrib["name"].endswith(f"_{column}") else "_tfrt"
        suite = rule.attrib["name"].removesuffix(f"_{column}")
        plain = {each.get("name"): each.get("value", "") for each in rule}
        timeout, count = plain["timeout"], max(int(plain["shard_count"]), 1)
        yield Declared(suite, column, tags, _values(rule, "args"), env, timeout, count)


def table(targets: Sequence[Declared]) -> str:
    """A row for each test. A disabled target shows the number of its reason, which follows."""
    present = {target.column for target in targets}
    columns = [c for name in shards.CONFIGS for c in (name, f"{name}_tfrt") if c in present]
    reasons: dict[str, int] = {}
    rows = {"test": dict(zip(columns, columns, strict=True))}
    for target in sorted(targets, key=lambda each: (each.suite, columns.index(each.column))):
        cell = "manual" if "manual" in target.tags else "on"
        if "disabled" in target.tags:
            reason = target.env.get("DISTRIBUTE_TEST_DISABLED", "no reason given")
            cell = f"off[{reasons.setdefault(reason, len(reasons) + 1)}]"
        rows.setdefault(target.suite, {})[target.column] = cell
    grid = [[name, *(cells.get(column, "-") for column in columns)] for name, cells in rows.items()]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
    return "\n".join([*lines, "", *(f"[{n}] {reason}" for reason, n in reasons.items())]).rstrip()
