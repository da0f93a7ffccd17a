"""One session, followed event by event onto a screen."""

import time
from uuid import UUID, uuid4

from keeld.cli.ctl import describe
from keeld.cli.ctl.questions import Questions
from keeld.cli.ctl.screen import Plain
from keeld.client import Client, Stream, StreamEvent
from keeld.events import (
    AssistantMessage,
    Ending,
    Partial,
    RunFinished,
    Selection,
    ToolResult,
    UserMessage,
)

ONLY_ECHOES = "This agent only echoes. For a real model, see --model in `keeld dev --help`."
BUSY = ("pending", "running", "waiting")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_UNSEEN = ""  # stands for the calls that a run may have made before we came


class Conversation:
    def __init__(
        self,
        client: Client,
        screen: Plain,
        session: UUID,
        *,
        after: int,
        busy: bool,
        everything: bool,
        echoes: set[str],
    ) -> None:
        self._client = client
        self._screen = screen
        self._session = session
        self._seq = after  # the last event seen
        self._everything = everything  # show other clients' turns too
        self._echoes = echoes  # the providers that only echo, until we have said so
        self._request_id = ""  # of our latest input
        self._asked: int | None = None  # its seq, while its run is unfinished
        self._answering = False  # the replies now arriving are to it
        self._ending: Ending | None = None
        self._calls = {_UNSEEN} if busy else set()  # the tool calls that have no result yet
        self._committed = after  # the last event known to exist
        self._questions = Questions(client, screen, session)

    def mention_echo(self, provider: str) -> None:
        if provider in self._echoes:
            self._echoes = set()
            self._screen.note(ONLY_ECHOES)

    def ask(self, text: str, selection: Selection | None) -> Ending:
        """Show the reply as it comes. Ctrl-C cancels the run, and a second one is raised."""
        self._request_id, self._ending = str(uuid4()), None
        sent = False
        with self._screen.working():
            try:
                with self._stream() as items:
                    sent = True
                    self._client.send(
                        self._session, text, request_id=self._request_id, selection=selection
                    )
                    while not self._ending:
                        self._attend()
                        self._show(next(items))
            except KeyboardInterrupt:
                if sent:
                    self._cancel()
                else:
                    self._screen.error("Not sent.")
        return self._ending or "cancelled"

    def catch_up(self) -> None:
        """Show what has been said, see a run in flight to its end, and ask what is open."""
        with self._screen.working():
            try:
                self._settle(attend=True)
                while self._questions.ask_one(parked=False):
                    pass
            except KeyboardInterrupt:
                self._cancel()

    def _cancel(self) -> None:
        self._screen.partial(Partial("reset"))
        self._screen.status("cancelling; Ctrl-C again leaves at once")
        self._client.cancel(self._session)
        self._settle(attend=False)

    def _settle(self, *, attend: bool) -> None:
        while True:
            view = self._client.session(self._session)
            busy = view.run_status in BUSY
            if not busy and self._seq >= view.last_seq:
                return
            with self._stream() as items:
                while True:
                    if attend:
                        self._attend()
                    self._show(item := next(items))
                    finished = isinstance(item, StreamEvent) and item.kind == RunFinished.KIND
                    if self._seq >= view.last_seq and (finished or not busy):
                        break

    def _attend(self) -> None:
        """While tools are at work, see to open decisions until the stream has something to read.

        This polls, since a sub-agent's question leaves no trace in its parent's log.
        """
        pause = _FIRST_PAUSE
        while self._calls and self._committed <= self._seq:
            view = self._client.session(self._session)
            self._committed = view.last_seq
            if self._committed > self._seq:
                return
            if self._questions.ask_one(parked=view.run_status == "waiting"):
                pause = _FIRST_PAUSE
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _stream(self) -> Stream:
        return self._client.stream(self._session, self._seq, self._screen.shows_partials)

    def _show(self, item: StreamEvent | Partial) -> None:
        if isinstance(item, Partial):
            self._screen.partial(item)
            return
        self._seq = item.seq
        match item.decode():
            case UserMessage(request_id=self._request_id):
                self._asked = item.seq
            case UserMessage(text=text) if self._everything:
                self._screen.question(text)
            case AssistantMessage() as message:
                self._calls = {call.id for call in message.calls}
                self._show_reply(message)
            case ToolResult() as result:
                self._calls.discard(result.tool_call_id)
                if self._answering or self._everything:
                    self._screen.note(describe.result(result))
            case RunFinished() as run:
                self._calls = set()
                self._show_ending(run)

    def _show_reply(self, message: AssistantMessage) -> None:
        self._answering |= self._asked in message.input_seqs
        if self._answering:
            self.mention_echo(message.provider)
        if self._answering or self._everything:
            self._screen.reply(message.text)
            for call in message.calls:
                self._screen.note(describe.call(call))

    def _show_ending(self, run: RunFinished) -> None:
        self._screen.partial(Partial("reset"))
        ours = self._asked in run.input_seqs
        if ours:
            self._ending, self._asked, self._answering = run.status, None, False
        if ours or self._everything:
            if run.status == "failed":
                self._screen.error(f"The run failed: {run.error}")
            elif run.status == "cancelled":
                self._screen.error("The run was cancelled.")
