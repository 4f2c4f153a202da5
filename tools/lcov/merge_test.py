import gzip
import json

from tools.lcov import merge


def test_a_test_reports_the_sums_for_the_files_that_bazel_lists(tmp_path):
    folder, output, manifest = tmp_path / "results", tmp_path / "output", tmp_path / "manifest"
    (folder / "deep").mkdir(parents=True)
    (folder / "one.dat").write_text("SF:a.py\nDA:2,1\nDA:10,0\nend_of_record\nSF:other.py\nDA:1,1")
    (folder / "two.dat").write_text("SF:a.py\nDA:2,2,checksum\nDA:1,0\nend_of_record\n")
    gcov = {"files": [{"file": "b.cc", "lines": [{"line_number": 5, "count": 7}]}]}
    (folder / "deep/b.gcov.json.gz").write_bytes(gzip.compress(json.dumps(gcov).encode()))
    manifest.write_text("a.py\nb.cc\n")
    paths = {"coverage_dir": folder, "output_file": output, "source_file_manifest": manifest}
    merge.main([*(f"--{name}={path}" for name, path in paths.items()), "--filter_sources=/usr/.+"])
    assert output.read_text().split() == [
        *("SF:a.py", "DA:1,0", "DA:2,3", "DA:10,0", "LH:1", "LF:3", "end_of_record"),
        *("SF:b.cc", "DA:5,7", "LH:1", "LF:1", "end_of_record"),
    ]
