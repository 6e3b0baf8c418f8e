"""A `Communicator` whose members are tasks that run at the same time, each with its own actor."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from dcq_dask.core.communicator import Communicator, Payload
from dcq_dask.core.threads import check_cancelled
from dcq_dask.execution.executor import Peer

POLL_SECONDS = 0.1


class ActorCommunicator(Communicator):
    """Member `rank` of `size`. Its actor's method `deliver_message` must forward to this object's.

    Each task sets `peers` before it communicates.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers: list[Peer] = []
        self.send_seconds = 0.0
        self.wait_seconds = 0.0  # For messages, after this member's own have been delivered.
        self._call_count = 0
        self._inbox: dict[tuple[int, int], Any] = {}  # By call number and sender.
        self._has_message = threading.Condition()

    def deliver_message(self, call_number: int, sender: int, message: Any) -> None:
        """Store a `message` from the member `sender`."""
        with self._has_message:
            self._inbox[call_number, sender] = message
            self._has_message.notify()

    def _receive(self, call_number: int, sender: int) -> Any:
        with self._has_message:
            while not self._has_message.wait_for(lambda: (call_number, sender) in self._inbox, POLL_SECONDS):
                check_cancelled()
            return self._inbox.pop((call_number, sender))

    def exchange(self, messages: Sequence[Payload]) -> list[Payload]:
        start_time = time.perf_counter()
        self._call_count += 1
        # Each member starts with a different recipient, so that they do not all send to the same one.
        recipients = [(self.rank + offset) % self.size for offset in range(1, self.size)]
        pending_calls = [
            self.peers[rank]("deliver_message", self._call_count, self.rank, messages[rank])
            for rank in recipients
        ]
        for wait_for_call in pending_calls:
            wait_for_call()
        self.deliver_message(self._call_count, self.rank, messages[self.rank])
        sent_time = time.perf_counter()
        received = [self._receive(self._call_count, sender) for sender in range(self.size)]
        self.send_seconds += sent_time - start_time
        self.wait_seconds += time.perf_counter() - sent_time
        return received
