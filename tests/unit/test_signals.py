from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from quotad.core import signals
from quotad.core.signals import Window
from quotad.policy.signals import RequestBurst, SustainedCpu
from quotad.runtimes.gpus import count_among
from tests.unit.test_breaker import new_session


@given(st.lists(st.floats(0, 0.5), min_size=1, max_size=400))
def test_a_window_that_is_read_once_for_each_step_is_never_far_out(gaps):
    """As the kernel has it read: after every fifth event."""
    window, span, times = Window(), 10, list(accumulate(gaps))
    window.growth(0, 0, span)
    for count, now in list(enumerate(times, 1))[4::5]:
        at_least = sum(at > now - span * (1 - 1 / 32) for at in times[:count])
        at_most = sum(at >= now - span * (1 + 1 / 32) for at in times[:count])
        assert at_least - 5.001 <= window.growth(now, count, span) <= at_most + 5.001


def test_a_window_takes_bounded_room_at_any_rate():
    window = Window()
    levels = [window.growth(number / 10_000, number, 1) for number in range(50_000)]
    assert abs(levels[-1] - 10_000) < 1
    assert len(window._samples) < 140


@given(st.lists(st.floats(0, 200)))
def test_a_signal_starts_above_its_threshold_and_ends_below_half(levels):
    signal, window, fired = RequestBurst(above=100), Window(is_full=True), False
    for level in levels:
        before, fired = fired, signals.fires(signal, window, level, fired)
        assert fired == (level > 100 or (before and level >= 50))


def test_the_default_catches_a_miner_that_rests_a_fifth_of_the_time_but_not_half():
    def caught_after(busy_share):
        signal, window = SustainedCpu(), Window()
        levels = (signals.level(signal, window, now, now * 4 * busy_share, cores=4) for now in range(0, 3600, 10))
        return next((10 * step for step, level in enumerate(levels) if level > signal.above), None)

    assert [caught_after(share) for share in (1, 0.8, 0.5)] == [600, 600, None]


def test_gpu_time_follows_the_gpus_that_are_running():
    session = new_session()
    for now, running, gpus in [(0, True, 2), (10, True, 3), (20, False, 0), (50, True, 0), (60, False, 0)]:
        session.count_wall_time(now, running, gpus)
    assert (session.used["wall_time"], session.used["gpu_time"]) == (30, 50)
    assert (
        count_among(["/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/dri/renderD128", "/dev/dri/card0"]) == 1
    )
