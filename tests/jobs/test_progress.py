import re
import sys
from types import SimpleNamespace

from arrowpack.jobs import progress


def test_a_log_gets_a_plain_line_now_and_then(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.shown_progress("Packing", 1000) as tick:
        for _ in range(100):
            clock.now += 1
            tick(10, 2_000_000)
    assert capsys.readouterr().err.splitlines() == [
        "Packing: 30%, 2.00M tokens/s, 0:01:10 left",
        "Packing: 60%, 2.00M tokens/s, 0:00:40 left",
        "Packing: 90%, 2.00M tokens/s, 0:00:10 left",
        "Packing: 100%, 2.00M tokens/s, took 0:01:40",
    ]


def test_only_a_terminal_gets_a_bar(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # which makes rich take a log for a terminal
    logged = cli("pack", corpus, tmp_path / "a", "--seq-length", 64).err
    assert re.fullmatch(r"Packing: 100%, [\d.,]+M tokens/s, took [\d:]+\n", logged)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\x1b[" in cli("pack", corpus, tmp_path / "b", "--seq-length", 64).err
