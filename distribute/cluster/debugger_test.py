import os
import pty
import re
import subprocess
import sys

LAUNCH = """
import sys
from distribute.cluster import launcher
sys.exit(launcher.launch([sys.executable, "-c", sys.argv[1]], num_workers=3))
"""
WORKER = """
import json, os
me = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
if me in {stopping}:
    breakpoint()
print("done", me)
"""


def command(*stopping):
    return [sys.executable, "-c", LAUNCH, WORKER.format(stopping=stopping)]


def test_workers_that_stop_take_turns_and_each_gets_its_own_lines():
    keys = "p f'I am {me}'\nc\n" * 3
    output = subprocess.check_output(command(0, 1, 2), input=keys, text=True, timeout=120)
    turns = re.findall(r"(?s)\(Pdb worker (\d)\) .*?'I am (\d)'.*?\(Pdb worker (\d)\)", output)
    assert sorted(turns) == [(worker,) * 3 for worker in "012"]


def test_a_worker_other_than_the_chief_reads_a_real_terminal():
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard:
        keyboard.write(b"me = 77\nc\n")
        output = subprocess.check_output(command(2), stdin=theirs, text=True, timeout=120)
    os.close(theirs)
    assert "[worker 2] done 77" in output
