"""The chief's watchdog, which hears from every worker and decides for all."""

import asyncio
import contextlib
import operator
import socket
import time
from typing import Any, NoReturn

from xla_py.cluster import diagnosis, time_split, watchdog
from xla_py.cluster.progress import Status
from xla_py.cluster.watchdog import Link, Message

_stage = operator.attrgetter("exiting", "comparing")


class ChiefWatchdog(watchdog.Watchdog):
    """Admits the job's workers, judges their reports and tells everyone the outcome."""

    def __init__(self, *args: Any, listener: socket.socket, service_port: int) -> None:
        super().__init__(*args)
        self._listener = listener
        self._service_port = service_port
        self._judge = diagnosis.Judge(self._addresses)
        self._fault: str | None = None
        self._gone: list[int] = []
        self._profiled = False

    def _sockets(self) -> list[socket.socket]:
        return [self._listener, *super()._sockets()]

    def _raise_fault(self, text: str) -> None:
        self._fault = self._fault or text
        self._wake.set()

    def _tell_all(self, **message: Any) -> None:
        for link in self._links.values():
            link.send(**message)
        self._obey(message)

    async def _watch(self) -> None:
        host = self._listener.getsockname()[0]
        server = await asyncio.start_server(
            self._serve,
            sock=self._listener,
            ssl=self._ssl,
            limit=watchdog.MAX_MESSAGE_BYTES,
            backlog=4096,
        )
        judge = self._judge
        while True:
            if self._gone:
                await asyncio.sleep(0.05)  # Lets a step that the dead worker finished end here too.
            judge.hear(0, self._status())
            review = judge.review(self._now, self._progress.timeout_seconds)
            for worker in self._links.keys() & review.silent:
                self._links[worker].ask_for_stack()
            if fault := self._fault or review.fault:
                await self._end(fault)
            if self._gone:
                await self._end(diagnosis.died(self._gone[0], judge.step()))
            if not self.formed.done() and not judge.absent:
                server.close()
                self._tell_all(service_port=self._service_port)
                self.formed.set_result((host, self._service_port))
            self._print_profile(review.finished)
            statuses = judge.statuses.values()
            polls = [status.polls for status in statuses if status.polls is not None]
            self._tell_all(
                warning=review.warning,
                suspects=review.suspects,
                finished=review.finished,
                count_polls=any(status.preempted for status in statuses),
                stop_at=max(polls) + 1 if len(polls) == len(self._addresses) else None,
            )
            if review.finished:
                return await self._wait_for_others_to_go(30)
            await self._tick()

    def _print_profile(self, last_chance: bool) -> None:
        rows = {w: status.profile for w, status in self._judge.statuses.items() if status.profile}
        if not self._profiled and (last_chance or len(rows) == len(self._addresses)):
            self._profiled = True
            watchdog.write(time_split.table(rows))

    async def _end(self, fault: str) -> NoReturn:
        self._tell_all(fault=fault)
        watchdog.say(0, "ERROR", fault)
        await self._wait_for_others_to_go(0.5)
        watchdog.exit_now()

    async def _wait_for_others_to_go(self, seconds: float) -> None:
        """XLA aborts a worker that outlives the chief's coordination service."""
        deadline = time.monotonic() + seconds
        while len(self._gone) < len(self._links) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
            worker = self._admit(link, await link.receive())
            if worker is None:
                return
            while (message := await link.receive()) is not None:
                if "fault" in message:
                    self._raise_fault(message["fault"])
                    continue
                status, before = Status(**message), self._judge.statuses.get(worker)
                self._judge.hear(worker, status)
                # Start-up and exit do not wait for the next heartbeat.
                if before is None or _stage(status) != _stage(before):
                    self._wake.set()
            self._gone.append(worker)
            self._wake.set()

    def _admit(self, link: Link, hello: Message | None) -> int | None:
        if hello is None or "identity" not in hello:
            return None  # A port scan or a health check.
        worker = hello.get("worker", 0)
        if not self._trusts(link):
            reason = "its certificate has no URI that starts with JAX_MTLS_PEER_URI_PREFIX"
        elif hello["identity"] != self._identity or worker not in range(1, len(self._addresses)):
            reason = "it belongs to another job, or its list of workers differs from the chief's"
        elif hello.get("version") != watchdog.VERSION:
            reason = f"it runs {hello.get('version')}, and the chief runs {watchdog.VERSION}"
        elif worker in self._links:
            reason = f"another process has already joined as worker {worker}"
        else:
            self._links[worker] = link
            return int(worker)
        peer = link.writer.get_extra_info("peername")[0]
        watchdog.say(0, "WARNING", f"refused a process on {peer}: {reason}.")
        link.send(refused=reason)
        return None
