"""What is printed while a job runs."""

import time

from batchproof.terminal import stages


def test_a_quick_job_prints_no_stage(capsys):
    with stages(patience=3600) as begin:
        begin("reading")
    assert capsys.readouterr().err == ""


def test_a_slow_job_prints_each_stage_without_waiting_for_the_next(capsys):
    with stages(patience=0.01) as begin:
        begin("reading")
        first = ""
        while not first.endswith("\n"):
            first += capsys.readouterr().err
            time.sleep(0.01)
        begin("folding")
        assert first.split()[1:] + capsys.readouterr().err.split()[1:] == ["reading", "folding"]
