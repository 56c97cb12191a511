"""The view itself."""

import time
from collections import Counter
from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer, Input, Static

from hwmon.classifiers.verdict import Verdict
from hwmon.console import plain
from hwmon.overview import Overview
from hwmon.top import table
from hwmon.top.processes import COLOURS, ProcessList, row_text
from hwmon.top.screens import Help, ProcessScreen, Question
from hwmon.top.signals import Signals
from hwmon.top.source import Answer, News, Poller, Source
from hwmon.wording import counted

_PATIENCE = 3.0  # seconds, beyond the interval


class Told(Message):
    def __init__(self, what: News | Answer | Exception) -> None:
        super().__init__()
        self.what = what


class ListScreen(Screen[None]):
    AUTO_FOCUS = "ProcessList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sort", "Sort"),
        Binding("slash", "filter", "Filter", priority=True),  # else keys typed right after it are lost
        Binding("escape", "clear_filter", show=False),
        Binding("a", "app.accept", "Accept"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.overview: Overview | None = None
        self.order, self.trends = next(iter(table.ORDERS)), table.Trends()
        self.processes, self.problem = ProcessList(self.trends), Static(classes="problem")
        self.processes.empty_text = "Waiting for the first events…"
        self._status, self._headings = Static(id="heading"), Static(id="columns")
        self._filter = Input(placeholder="filter by pid, state or path", compact=True, select_on_focus=False)

    def compose(self) -> ComposeResult:
        yield from (self.problem, self._status, self._headings, self.processes, self._filter, Footer())

    def show(self, from_top: bool = False) -> None:
        if not (overview := self.overview):
            return
        rows = table.arranged(overview.processes, self.order, self._filter.value)
        self.processes.empty_text = (
            "Nothing matches the filter." if self._filter.value else "No process has run yet."
        )
        self.processes.show(rows, from_top)
        counts, total = Counter(process.verdict for process in overview.processes), len(overview.processes)
        text = Text(table.status(overview) + "\n")
        text.append(f"{len(rows):,} of " * (len(rows) < total) + counted(total, "process", "processes"))
        for verdict in sorted(counts, key=lambda each: (not each.flagged, list(Verdict).index(each))):
            text.append(" · ").append(f"{counts[verdict]:,} {verdict}", COLOURS.get(verdict, ""))
        self._status.update(text.append(f"\n{plain(overview.note)}" if overview.note else ""))
        headings = [heading + "▾" * (heading == self.order) for heading in table.COLUMNS]
        self._headings.update(Text("".join(row_text(headings, self.size.width - 1)), no_wrap=True))

    def on_resize(self) -> None:
        self.show()

    def action_sort(self) -> None:
        orders = list(table.ORDERS)
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        self.show(from_top=True)

    def action_filter(self) -> None:
        self._filter.display = True
        self.set_focus(self._filter)

    def action_clear_filter(self) -> None:
        self._filter.value = ""
        self.on_input_submitted()

    def on_input_changed(self) -> None:
        self.show(from_top=True)

    def on_input_submitted(self) -> None:
        self._filter.display = bool(self._filter.value)
        self.set_focus(self.processes)


class Top(App[None]):
    TITLE = "hwmon top"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (72, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "finish", "Finish replay"),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("ctrl+z", "pause", show=False, priority=True),
    ]
    CSS = """
    #heading { max-height: 8; padding: 0 1; }
    #columns { height: 1; background: $panel; text-style: bold; }
    .problem { display: none; padding: 0 1; background: $error; color: white; }
    ProcessList { height: 1fr; overflow-x: hidden; scrollbar-size-vertical: 1; scrollbar-gutter: stable; }
    Input { display: none; }
    Horizontal { border-top: solid $panel; }
    OptionList, OptionList:focus {
        width: 28%; max-width: 48; height: 100%; border: none; padding: 0;
        text-wrap: nowrap; text-overflow: ellipsis; scrollbar-size-vertical: 1;
    }
    OptionList:focus > .option-list--option-highlighted { background: #1f4a7d; }
    VerticalScroll { padding: 0 0 0 1; max-width: 100; scrollbar-size-vertical: 1; }
    .-narrow Horizontal { layout: vertical; }
    .-narrow OptionList, .-narrow OptionList:focus { width: 100%; max-width: 100%; height: 4; }
    ModalScreen { align: center middle; }
    ModalScreen > Static {
        width: 78; max-width: 100%; padding: 1 2; border: round $primary; background: $surface;
    }
    """

    def __init__(
        self, source: Source, interval: float = 1.0, finish: Callable[[], None] | None = None
    ) -> None:
        """`finish` makes a replay run at full speed. A daemon has none."""
        super().__init__()
        self.listing = ListScreen()
        self._opened: ProcessScreen | None = None
        self._poller = Poller(source, interval, lambda what: self.post_message(Told(what)))
        self._signals = Signals(self)
        self._interval, self._finish, self._heard = interval, finish, time.monotonic()

    def get_default_screen(self) -> Screen:
        return self.listing

    def on_mount(self) -> None:
        self._signals.install()
        self._poller.start()
        self.set_interval(1, self._check_silence)

    def on_unmount(self) -> None:
        self._signals.remove()
        self._poller.stop()

    def on_told(self, message: Told) -> None:
        what = message.what
        if isinstance(what, Exception):
            raise what
        if isinstance(what, Answer):
            self._say(what.text, what.is_good)
            return
        self._heard = time.monotonic()
        self._show_problem(what.problem)
        if what.overview:
            self.listing.overview = what.overview
            self.listing.trends.add(what.overview.processes)
            self.listing.show()
        if self._opened and what.opened and what.opened.image == self._opened.process.image:
            self._opened.show(what.detail)

    async def on_process_list_opened(self) -> None:
        if not self._opened and (process := self.listing.processes.selected):
            self._opened = ProcessScreen(process)
            await self.push_screen(self._opened, self._close)
            self._poller.open(process)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "finish" or self._finish is not None

    def action_accept(self) -> None:
        process = self._opened.process if self._opened else self.listing.processes.selected
        if self._finish:
            self._say("A replay changes no model. `hwmon train --update MODEL` learns a trace.", False)
        elif process and process.verdict.flagged:
            self.push_screen(Question(process), lambda yes: self._poller.accept(process) if yes else None)
        else:
            self._say("Only a flagged process has an alarm to accept.", False)

    def action_finish(self) -> None:
        if self._finish:
            self._finish()

    def action_pause(self) -> None:
        self._signals.pause()

    def action_help(self) -> None:
        self.push_screen(Help())

    def _close(self, _: object) -> None:
        self._opened = None
        self._poller.open(None)

    def _say(self, text: str, is_good: bool) -> None:
        self.notify(plain(text), severity="information" if is_good else "warning", markup=False, timeout=8)

    def _check_silence(self) -> None:
        silence = time.monotonic() - self._heard
        if silence > self._interval + _PATIENCE and (self.listing.overview or not self._finish):
            self._show_problem(f"no answer for {silence:.0f} s")

    def _show_problem(self, problem: str) -> None:
        for banner in [self.listing.problem, *([self._opened.problem] if self._opened else [])]:
            if problem or banner.display:
                banner.display = bool(problem)
                banner.update(Text(f"Not up to date: {plain(problem)}"))


def show(source: Source, interval: float, finish: Callable[[], None] | None = None) -> None:
    app = Top(source, interval, finish)
    app.run()
    if app.return_code:
        raise SystemExit(2)
