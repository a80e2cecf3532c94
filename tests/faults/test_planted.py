"""Every planted fault is found with its kind, line, work-item and index, and no look-alike raises an alarm."""

import pytest

from support.planted import CASES
from support.processes import importing_support


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.replace(" ", "-"))
def test_the_fault_is_found_and_its_look_alike_is_clean(backend, case):
    case.verify()


@pytest.mark.slow
def test_look_alikes_are_clean_under_full():
    for case in CASES:
        case.run(is_faulty=False, check="full")


@pytest.mark.slow
def test_three_ranks_report_the_same(on_ranks):
    script = """
        import warnings
        from support.planted import CASES
        warnings.simplefilter("ignore", krn.UnsplitWarning)
        for case in CASES:
            case.verify()
        if krn.rank() == 0:
            print(len(CASES), "found")
    """
    assert f"{len(CASES)} found" in on_ranks(3, script, env=importing_support())
