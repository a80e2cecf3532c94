"""Which device each rank of a node takes, and which it passes over."""

from types import SimpleNamespace

import pytest

import krn
from krn.backends.cuda import nvrtc
from krn.cli import doctor
from krn.runtime import devices

ARCHITECTURES = {12: [50, 60, 70, 75, 80, 90], 13: [75, 80, 90, 100]}


def test_ranks_take_turns_among_the_gpus_of_one_driver(monkeypatch):
    kinds = [("a", True), ("a", True), ("b", True), ("a", False)]
    found = [
        SimpleNamespace(name=f"opencl:{number}", description="", driver=driver, is_gpu=is_gpu, obstacle=None)
        for number, (driver, is_gpu) in enumerate(kinds)
    ]
    monkeypatch.setattr(devices, "devices_of", lambda backend: found)
    monkeypatch.setattr(devices, "host", lambda: None)
    taken = []
    for rank in range(4):
        monkeypatch.setattr(devices, "launched", lambda rank=rank: SimpleNamespace(local_rank=rank))
        taken.append(devices.choose.__wrapped__("opencl").name)
    assert taken == ["opencl:0", "opencl:1", "opencl:0", "opencl:1"]


@pytest.mark.parametrize(
    ("major", "architecture", "driver", "remedy"),
    [
        (13, 90, 13000, None),
        (12, 70, 12000, None),
        (12, 90, 13000, None),
        (13, 70, 13000, "krn[cuda12]"),
        (13, 90, 12080, "driver 580 or later"),
        (12, 80, 11080, "driver 525 or later"),
        (12, 100, 13000, "krn[cuda]"),
        (12, 60, 12040, "opencl"),
    ],
)
def test_what_nvrtc_can_serve(monkeypatch, major, architecture, driver, remedy):
    library = SimpleNamespace(
        nvrtcVersion=lambda: (0, major, 0), nvrtcGetSupportedArchs=lambda: (0, ARCHITECTURES[major])
    )
    monkeypatch.setattr(nvrtc, "_library", lambda: library)
    obstacle = nvrtc.obstacle(architecture, driver)
    assert obstacle is None if remedy is None else remedy in obstacle


def test_a_card_that_cannot_be_served_is_passed_over_with_its_reason(monkeypatch):
    card = SimpleNamespace(name="cuda:0", description="V100", driver=None, is_gpu=True, obstacle="install krn[cuda12]")
    found = {"cpu": [devices.host()], "cuda": [card], "opencl": []}
    monkeypatch.setattr(devices, "devices_of", found.get)
    monkeypatch.setattr(doctor, "devices_of", found.get)
    with pytest.warns(RuntimeWarning, match=r"runs on cpu.*V100.*cuda12"):
        assert devices.choose.__wrapped__("auto") is devices.host()
    with pytest.raises(krn.BackendError, match=r"V100.*cuda12"):
        devices.choose.__wrapped__("cuda")
    assert devices.devices() == [devices.host()]
    assert doctor._backend("cuda") == [("cuda:0", "missing", "V100 cannot be used: install krn[cuda12]")]

    found["cuda"].append(newer := SimpleNamespace(**vars(card) | {"name": "cuda:1", "obstacle": None}))
    assert devices.choose.__wrapped__("auto") is devices.choose.__wrapped__("cuda") is newer
