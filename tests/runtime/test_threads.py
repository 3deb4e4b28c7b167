"""Sharing cores: among one image's threads, among many images, and with other programs."""

import itertools
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SHAPES, SHAPES_PICTURE, SMALL, run_python, write_video
from hypothesis import given, settings
from hypothesis import strategies as st

from pydarknet import DarknetError, Detector, train
from pydarknet.media import images
from pydarknet.runtime.cpu.kernels.kernel import Buffer, Dynamic, Kernel
from pydarknet.runtime.cpu.kernels.tracing import call, when
from pydarknet.runtime.cpu.kernels.worker import Worker
from pydarknet.runtime.cpu.threads import IdleMeter, Passes, Team, limited, side_by_side
from pydarknet.util import machine

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def cores(monkeypatch):
    """A machine of many cores."""
    monkeypatch.setattr(machine, "cores", lambda: 64)


@Kernel
def take_items(worker: Worker, count: Dynamic, nap: Dynamic, times: Buffer, owners: Buffer):
    """Count each item's turns, and note who had it. Thread 1 sleeps for `nap` µs at each."""
    for item in worker.share(count):
        (times + item).atomic_add(1)
        (owners + item).atomic_add(worker.number)
        with when(worker.number.compare("==", 1) & (nap > 0)):
            call(worker.nap, nap)


def turns_and_owners(count, nap=0):
    times, owners = torch.zeros(2, count + 1, dtype=torch.int64)
    take_items(count=count, nap=nap, times=times, owners=owners)
    return times.tolist(), owners[:count].tolist()


@pytest.mark.parametrize("threads", [7], indirect=True)
def test_each_item_is_claimed_once(threads):
    @given(st.integers(0, 500), st.integers(1, 7))
    @settings(max_examples=60, deadline=None, derandomize=True)
    def check(count, team):
        with limited(team):
            assert turns_and_owners(count)[0] == [1] * count + [0]

    check()


@pytest.mark.skipif(sys.platform == "win32", reason="needs usleep")
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_slow_thread_loses_its_part_to_the_other(threads):
    _, owners = turns_and_owners(16, nap=300_000)
    assert Counter(owners)[1] <= 2


@pytest.mark.parametrize("threads", [9], indirect=True)
def test_results_do_not_depend_on_who_ran_what(threads, cores, tiny, dog, estimated):
    pixels = images.read(dog, 3)
    results = []
    for count in (1, 2, 9):
        detector = Detector(*tiny, size=224, thresh=0.01, threads=count)
        results += [detector(pixels), *detector([pixels] * 4)]
    assert len(results[0]) > 10
    for found in results:
        assert np.array_equal(found.scores, results[0].scores)
        assert np.array_equal(found.boxes, results[0].boxes)


@pytest.mark.parametrize("threads", [4], indirect=True)
def test_items_run_side_by_side_in_order_and_the_last_get_more_threads(threads):
    meeting = threading.Barrier(2, timeout=30)

    def work(item):
        meeting.wait()
        return item, torch.get_num_threads()

    expected = [(n, 1) for n in range(8)] + [(8, 2), (9, 2)]
    assert list(side_by_side(work, range(10), lanes=4, threads=4)) == expected
    assert torch.get_num_threads() == 4


def test_reading_ahead_is_bounded():
    endless = itertools.count()
    results = side_by_side(abs, endless, lanes=4, threads=4)
    assert list(itertools.islice(results, 50)) == list(range(50))
    assert next(endless) <= 50 + 3 * 4


@pytest.mark.parametrize("threads", [3], indirect=True)
@pytest.mark.parametrize("job", ["list", "video", "tiles"])
def test_each_job_has_an_image_per_core(job, threads, cores, monkeypatch):
    detector = Detector(SHAPES, tile=128 if job == "tiles" else None)
    start = detector.runner.start
    teams = []
    monkeypatch.setattr(
        detector.runner, "start", lambda *x: teams.append(torch.get_num_threads()) or start(*x)
    )
    if job == "video":
        frames = [found.frame for found in detector.stream(write_video("a.mp4", 40))]
        assert frames == list(range(1, 41))
    else:
        detector([SHAPES_PICTURE] * 9 if job == "list" else SHAPES_PICTURE)
    assert teams.count(1) >= 6


def test_a_thread_may_go_on_after_the_main_one_has_ended():
    script = (
        "import threading; from pydarknet.runtime.cpu.threads import side_by_side\n"
        "def work(): threading.main_thread().join(); print(*side_by_side(abs, range(5), 2, 2))\n"
        "threading.Thread(target=work).start()"
    )
    assert run_python("-c", script).stdout == "0 1 2 3 4\n"


def sizes_over_time(team, free_cores, windows, waits=0.0):
    """The team's sizes, on a made-up machine where threads without a core get in the way."""
    sizes = []
    for _ in range(windows):
        is_starved = team.size > free_cores
        seconds = 4 / min(team.size, free_cores) * (1.5 if is_starved else 1)
        own_seconds = seconds * (0.6 if is_starved else 1 - waits)
        sizes.append(team.size)
        team.add(Passes(team.size, 1, seconds, own_seconds))
    return sizes


@pytest.mark.parametrize(("most", "free"), [(2, 1), (8, 6), (32, 24), (32, 4)])
def test_a_starved_team_shrinks_and_grows_back(most, free):
    team = Team(most)
    assert set(sizes_over_time(team, most, 100)) == {most}
    assert sizes_over_time(team, free, 200).count(free) > 175
    assert sizes_over_time(team, most, 80)[-1] == most


def test_a_passing_neighbour_is_soon_forgotten():
    team = Team(2)
    for _ in range(10):
        sizes_over_time(team, 1, 1)
        assert sizes_over_time(team, 2, 10).count(1) <= 3


def test_a_slow_first_pass_does_not_put_a_team_off_shrinking():
    team = Team(2)
    sizes_over_time(team, 1, 1)
    team.add(Passes(1, 1, 100, 100))
    assert sizes_over_time(team, 1, 30).count(2) <= 3


def test_a_team_that_only_waits_for_python_keeps_its_threads():
    sizes = sizes_over_time(Team(32), 32, 200, waits=0.3)
    assert sizes.count(32) > 180 and min(sizes) == 24


@pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    assert Detector(SHAPES, brief=True).runner.threads == expected


@pytest.mark.parametrize("threads", [4], indirect=True)
def test_the_threads_option(threads, cli, shapes_data, monkeypatch):
    seen = set()
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(Team, "add", lambda _, passes: seen.add(passes.size))
    Detector(SHAPES, threads=3)(SHAPES_PICTURE)
    cli("detect", SHAPES, SHAPES_PICTURE, "--threads", 2)
    train(shapes_data, SMALL, threads=1, callback=lambda _: seen.add(torch.get_num_threads()))
    assert seen == {1, 2, 3} and torch.get_num_threads() == 4
    with pytest.raises(DarknetError, match="threads is a whole number"):
        Detector(SHAPES, threads=0)


def test_a_pipeline_sleeps_off_what_it_took_beyond_its_cores(monkeypatch):
    naps = []
    monkeypatch.setattr(machine.time, "sleep", naps.append)
    monkeypatch.setattr(machine.time, "perf_counter", iter([0, 10]).__next__)
    monkeypatch.setattr(machine.time, "process_time", iter([0, 26]).__next__)
    pacer = machine.Pacer()
    pacer.keep_to_limit()
    with machine.limited_to(2):
        pacer.keep_to_limit()
    monkeypatch.undo()
    assert naps == [3]


@pytest.mark.parametrize(("idle_cores", "size"), [(0.1, 1), (0.9, 2)])
def test_a_training_team_tries_to_grow_only_beside_an_idle_core(idle_cores, size, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("pydarknet.runtime.cpu.threads.time", clock)
    monkeypatch.setattr("psutil.cpu_times", lambda: SimpleNamespace(idle=idle_cores * clock.now))
    team = Team(2, IdleMeter())
    team.add(Passes(2, work=1, seconds=1, own_seconds=0.5))
    for _ in range(4):
        clock.now += 1
        team.add(Passes(team.size, work=1, seconds=0.3 / team.size, own_seconds=0.3))
    assert team.size == size


def test_a_core_that_was_idle_before_a_neighbour_came_is_no_room_to_grow(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("pydarknet.runtime.cpu.threads.time", clock)
    monkeypatch.setattr("psutil.cpu_times", lambda: SimpleNamespace(idle=min(clock.now, 100)))
    team = Team(2, IdleMeter())
    for clock.now in range(101, 106):
        team.add(Passes(team.size, work=1, seconds=team.size, own_seconds=1))
        assert team.size == 1
