"""A progress line for long runs, in a terminal or a notebook."""

import threading
from types import TracebackType
from typing import Self

from vbrefine.terminal import escape_controls

DISPLAY_DELAY_SECONDS = 1.0  # the delay before the display appears, so that short runs do not flicker
MAX_DISPLAYED_FRACTION = 0.99  # rich stops the spinner and the clock of a task that reaches its total


class Progress:
    """A context manager. It displays nothing if stderr is neither a terminal nor a notebook."""

    def __init__(self, enabled: bool) -> None:
        self._display = None
        self._activity, self._ess_text = "", ""
        if not enabled:
            return
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._display = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task = self._display.add_task("reading the model", total=None)
        self._timer = threading.Timer(DISPLAY_DELAY_SECONDS, self._display.start)

    def start_stage(self, name: str) -> None:
        """Display `name`, without the ESS of the previous stage."""
        self._ess_text = ""
        self.update_display(name)

    def update_display(self, activity: str, fraction: float = 0.0) -> None:
        """Display `activity`, and a bar for the completed `fraction` of the current phase."""
        self._activity = activity
        self._refresh(total=1.0, completed=min(fraction, MAX_DISPLAYED_FRACTION))

    def update_ess(self, ess: float, target_ess: float, slowest_variable: str = "") -> None:
        """Display the latest ESS after the activity, until the stage ends."""
        self._ess_text = f", ESS {ess:,.0f} of {target_ess:,.0f}"
        if slowest_variable:
            self._ess_text += f", slowest {slowest_variable}"
        self._refresh()

    def _refresh(self, total: float | None = None, completed: float | None = None) -> None:
        if self._display is not None:
            description = escape_controls(self._activity + self._ess_text)
            self._display.update(self._task, description=description, total=total, completed=completed)

    def __enter__(self) -> Self:
        if self._display is not None:
            self._timer.start()
        return self

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._display is None:
            return
        self._timer.cancel()
        self._timer.join()
        if self._display.live.is_started:
            self._display.stop()
