import asyncio
import os
import shlex
import signal
import termios
import threading
import time
import tty

import psutil
import pytest
from msgspec.structs import replace

from hwmon.classifiers.memory.model import MemoryModel
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.tracefile import write_trace
from hwmon.errors import HostError
from hwmon.overview import Detail, Overview, Process
from hwmon.reports.investigation import report
from hwmon.sim.simulator import simulate
from hwmon.top import replay
from hwmon.top.app import Top
from hwmon.top.table import Trends
from tests.app.views.named import SHOWN, hostile
from tests.daemons import own_daemon, until
from tests.programs import WORKER, build
from tests.simulated import EVENTS, trained, verdicts
from tests.support import HWMON, hwmon, records
from tests.terminals import CTRL_Z, DOWN, END, ENTER, ESCAPE, UP, shell, top


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """The arguments for a replay of three processes, and the verdict on the one that deviates."""
    folder = tmp_path_factory.mktemp("top")
    write_trace(folder / "run.hwt", hostile(9, "unusual_data", processes=3, share=0.5))
    trained().save(folder / "model")
    flagged, *_ = verdicts(trained(), hostile(9, "unusual_data", processes=3, share=0.5))
    assert flagged.verdict.flagged
    return ["--model", folder / "model", folder / "run.hwt"], flagged


def test_keys_on_a_replay(replayed):
    arguments, flagged = replayed
    with top(*arguments, "--speed", 0.001, "--interval", 0.2, columns=160) as terminal:
        terminal.expect("replay at", "source simulated", seconds=600)
        terminal.press("f", "replay ended", f"3 processes · 1 {flagged.verdict} · 2 benign", "0 lost", SHOWN)
        first = terminal.screen.display[4].split()
        assert first[:3] == [str(flagged.pid), flagged.verdict, f"{flagged.score:.2f}"]
        terminal.press("s", "SAMPLES▾")
        terminal.press("/benign /s", "2 of 3 processes", "SAMPLES▾", without=f"{flagged.pid} ")
        terminal.press("zz", "Nothing matches")
        terminal.press(ESCAPE, f"{flagged.pid} ", without="of 3")
        terminal.press("sssss", "SCORE▾")
        terminal.press(
            DOWN + UP + ENTER, f"pid {flagged.pid}", "Why: ", "What it touches", "baseline", "this run"
        )
        assert SHOWN + "</script>[/]" in terminal.text
        terminal.press("a", "changes no model")
        terminal.press(END, without="Why: ")
        terminal.press("?", "The highest so far")
        terminal.press(ESCAPE, without="The highest so far")
        terminal.press(ESCAPE, "SCORE▾")
        terminal.press("q")
        assert terminal.status() == 0
        assert b"\x1b]0;t" not in terminal.written and "\u202e".encode() not in terminal.written


def test_a_narrow_terminal_keeps_the_program_and_the_reason(replayed):
    arguments, flagged = replayed
    with top(*arguments, "--speed", 0, columns=48) as terminal:
        terminal.expect("replay ended", "PROGRAM", "\\u202e (ended)", without="SAMPLES", seconds=600)
        terminal.press(ENTER, f"Why: {flagged.functions[0].reason[:30]}")


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("ending", ["q", "\x03", signal.SIGTERM])
def test_it_ends_and_restores_the_terminal_after_it_was_stopped(replayed, ending):
    with top(*replayed[0], "--speed", 0) as terminal:
        terminal.expect("replay ended", seconds=600)
        process = psutil.Process(terminal.process.pid)
        for number in (signal.SIGSTOP, signal.SIGTSTP, signal.SIGSTOP):
            process.send_signal(number)
            terminal.until(lambda: is_stopped(process))
            terminal.clear()
            process.resume()
            terminal.expect("replay ended", "SCORE▾", "Quit")
        terminal.press("s", "SAMPLES▾")
        if ending == signal.SIGTERM:
            process.terminate()
        else:
            terminal.press(ending)
        assert terminal.status() == 0
        assert terminal.modes[tty.LFLAG] & termios.ECHO and terminal.modes[tty.LFLAG] & termios.ICANON


def test_job_control_in_a_shell(replayed):
    with shell() as terminal:
        command = shlex.join(map(str, [*HWMON, "top", *replayed[0], "--speed", 0]))
        terminal.press(command + ENTER)
        terminal.expect("replay ended", seconds=600)
        (process,) = psutil.Process(terminal.process.pid).children()
        for stop in (lambda: terminal.press(CTRL_Z), process.suspend):
            terminal.clear()
            stop()
            terminal.expect("Stopped")
            terminal.clear()
            terminal.press("bg; wait %1; echo waited $((6 * 7))" + ENTER, "waited 42", without="SCORE")
            terminal.press("fg" + ENTER, "replay ended", "SCORE▾", "Quit")
            terminal.press("s", "SAMPLES▾")
            terminal.press("sssss", "SCORE▾")
        terminal.clear()
        terminal.press(CTRL_Z, "Stopped")
        terminal.press("kill %1" + ENTER)
        terminal.until(lambda: not process.is_running(), 30)


def test_in_a_pipe_it_prints_the_list_once(replayed):
    arguments, flagged = replayed
    text = hwmon("top", *arguments).stdout
    assert text.splitlines()[2].split()[:2] == [str(flagged.pid), flagged.verdict] and SHOWN in text
    result = hwmon("top", "--json", *arguments)
    assert records(result, "process")[0]["score"] == flagged.score
    assert records(result, "overview")[0]["events"] == EVENTS


def test_without_a_daemon_it_says_so(tmp_path):
    assert "no daemon is running" in hwmon("top", "--state-dir", tmp_path, status=2).stderr


def test_a_replay_keeps_pace_and_keeps_the_flagged(monkeypatch):
    def run():
        return simulate(1, 9, EVENTS, "anonymous_code", processes=6)

    now = [100.0]
    monkeypatch.setattr(replay, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(replay, "MOST_ENDED", 2)
    played = replay.Replay(run(), MemoryModel.of(trained()), speed=2)
    played.overview()
    now[0] += 0.5
    overview = played.overview()
    assert overview.note == "replay at 1.0 s" and 0 < overview.events < EVENTS
    expected = verdicts(trained(), run())
    rows = sorted((each.pid, each.score, each.ended) for each in played.final_overview().processes)
    assert rows == [(each.pid, each.score, True) for each in (expected[0], *expected[-2:])]


def test_accepting_an_alarm_of_a_real_daemon(tmp_path):
    program = build(tmp_path, WORKER).rename(tmp_path / os.fsdecode(b"[b]<i>\x1b[2J\xff"))
    with own_daemon(tmp_path) as daemon:
        daemon.start()

        def is_learned():
            daemon.run(program)
            return any(
                each.progress.state == "monitoring" and "<i>" in each.program.path
                for each in daemon.baselines()
            )

        until(is_learned, 120, 0)
        with top("--state-dir", daemon.state, "--interval", 0.2, columns=160) as terminal:
            terminal.expect("source timer at", "hwmon's cost")

            terminal.process.send_signal(signal.SIGSTOP)
            pid = daemon.run(program, "deviate")
            until(lambda: daemon.alerts(pid))  # a stuck view holds nothing up
            terminal.process.send_signal(signal.SIGCONT)

            terminal.expect(f"{pid} ", "(ended)", "[b]<i>\\x1b[2J\\")
            terminal.press(ENTER, f"pid {pid}", "checksum", "Why: ", "libc.so.6's data")
            written = report(daemon.alerts(pid)[-1]["bundle"], tmp_path / "report.html")
            assert not written.failures and any(verdict.flagged for verdict in written.verdicts)
            terminal.press("a", "y  accept")
            terminal.press("n", without="y  accept")
            assert not any(each.progress.accepted for each in daemon.baselines())
            terminal.press("a", "y  accept")
            terminal.press("y", "gone; this is the last")
            assert any(each.progress.accepted for each in daemon.baselines())
            terminal.press(ESCAPE, "SCORE▾", without=f"{pid} ")
            assert b"\x1b[2J\\" not in terminal.written and b"\xff" not in terminal.written

            daemon.stop()
            terminal.expect("Not up to date: no daemon is running")
            terminal.press("q")
            assert terminal.status() == 0
        assert b"\x1b" not in daemon.log.read_bytes() and b"\xff" not in daemon.log.read_bytes()


class Scripted:
    """A source that a test can change, break or freeze."""

    def __init__(self, count):
        self.processes = [
            Process(n, n, f"/bin/p{n}", Verdict.SUSPICIOUS, 0.6 - n / 1e5, 0.5, 1.0, 99)
            for n in range(1, count + 1)
        ]
        self.accepted, self.error, self.awake = [], None, threading.Event()
        self.awake.set()

    def overview(self):
        self.awake.wait()
        if self.error:
            raise self.error
        return Overview("timer", 99, 100, 25, 0.004, list(self.processes))

    def detail(self, image):
        (process,) = (each for each in self.processes if each.image == image)
        return Detail(process, "", {}, 1, None, None, 1, 1, [], [])

    def accept(self, image):
        self.accepted.append(image)
        return "[accepted"


def drive(source, script):
    async def run():
        app = Top(source, 0.1)
        async with app.run_test(size=(100, 30), notifications=True) as pilot:

            async def wait(condition):
                deadline = time.monotonic() + 30
                while not condition():
                    assert time.monotonic() < deadline
                    await asyncio.sleep(0.02)

            await wait(lambda: app.listing.overview)
            await script(app, pilot.press, wait)

    asyncio.run(run())


def test_the_cursor_stays_on_its_process_among_thousands():
    source = Scripted(5000)

    async def script(app, press, wait):
        rows = app.listing.processes
        await press("end", "up")
        assert rows.selected.pid == 4999 and "/bin/p4999" in rows.render_line(rows.size.height - 2).text
        await press("a")
        source.processes[4998] = replace(source.processes[4998], score=0.9)
        await wait(lambda: rows.rows[0].pid == 4999)
        assert rows.selected.pid == 4999
        await press("y")
        await wait(lambda: source.accepted)
        assert source.accepted == [4999]

    drive(source, script)


def test_it_accepts_nothing_for_another_process_of_the_same_number():
    source = Scripted(1)

    async def script(app, press, wait):
        await press("a")
        source.processes[0] = replace(source.processes[0], pid=77)
        await press("y")
        await wait(lambda: app.query("Toast"))
        assert not source.accepted

    drive(source, script)


def test_keys_work_while_the_source_is_stuck_and_the_view_says_that_it_is_old():
    source = Scripted(3)

    async def script(app, press, wait):
        problem = app.listing.problem
        source.awake.clear()
        await press("down")
        assert app.listing.processes.selected.pid == 2
        await wait(lambda: problem.display and "no answer" in str(problem.content))
        source.error = HostError("it fell over")
        source.awake.set()
        await wait(lambda: "it fell over" in str(problem.content))
        source.error = None
        await wait(lambda: not problem.display)

    drive(source, script)


def test_trend():
    trends, (process,) = Trends(), Scripted(1).processes
    for now in (0, 0, 0.3, 0.55, 0.99, 0.3):
        trends.add([replace(process, score=now and 0.99, now=now)])
    assert trends.of(process) == "▁▁▃▅█▃"
