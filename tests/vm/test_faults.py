"""The fault test again, where the clock can be stepped, pids reused and real limits rewritten."""

from tests.kernel.test_faults import test_nothing_leaks_runs_or_is_lost_under_faults

__all__ = ["test_nothing_leaks_runs_or_is_lost_under_faults"]
