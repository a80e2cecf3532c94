"""Checkers that share nothing with krn agree that a program which faults touches no other memory."""

import re
import sys

import pytest

from support import machine
from support.planted.bounds import CASES
from support.processes import importing_support, run

# At the end one store runs unchecked, to show that the checker is looking.
PROGRAM = """
import sys
import krn
from support.planted.bounds import CASES

for case in CASES:
    case.verify_fault()
for stream in (sys.stdout, sys.stderr):
    print(f"{len(CASES)} faults were found; now unchecked", file=stream, flush=True)
next(case for case in CASES if case.name == "store far away").run(is_faulty=True, check="off")
"""


def invalid_accesses(checker, backend):
    """What the checker says of the checked programs, and of the unchecked one."""
    done = run([*checker, sys.executable, "-c", PROGRAM], env=importing_support() | {"KRN_BACKEND": backend})
    mark = f"{len(CASES)} faults were found; now unchecked"
    assert mark in done.stdout, done.stdout + done.stderr
    halves = zip(done.stdout.split(mark), done.stderr.split(mark), strict=True)
    return [
        re.findall(r"(?:Invalid|Unaligned) .*(?:read|write|load|store|atomic).*\n.*", "".join(half)) for half in halves
    ]


@pytest.mark.slow
def test_oclgrind_sees_no_invalid_access():
    machine.require_backend("opencl")
    checked, unchecked = invalid_accesses([machine.require_program("oclgrind")], "opencl")
    assert not checked
    assert unchecked


def test_compute_sanitizer_sees_no_invalid_access():
    machine.require_backend("cuda")
    program = machine.find_program("compute-sanitizer") or pytest.skip("compute-sanitizer is not installed")
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--show-backtrace", "no", "--padding", "64"]
    checked, unchecked = invalid_accesses([program, *options], "cuda")
    assert not checked
    assert unchecked
