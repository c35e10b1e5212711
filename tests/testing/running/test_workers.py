"""The pool of child processes."""

import os

from opkiln.testing.running import workers


def tell_process(send):
    send(os.getpid())


def test_a_process_is_replaced_after_its_share_of_tasks(monkeypatch):
    monkeypatch.setattr(workers, "_MOST_TASKS", 2)
    first, second, third = (message for _, message in workers.Pool(1).run([tell_process] * 3))
    assert first == second != third
