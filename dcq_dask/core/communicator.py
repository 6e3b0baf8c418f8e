"""Collective communication among the processes that each hold one shard of a matrix."""

from collections.abc import Sequence
from typing import TypeVar

Payload = TypeVar("Payload")


class Communicator:
    """One member's connection to a group of `size` members. This base class is a group of one.

    All members must call the same methods in the same order. A call returns once every member has made it.
    """

    rank = 0  # This member's index in the group.
    size = 1

    def exchange(self, messages: Sequence[Payload]) -> list[Payload]:
        """Send `messages[i]` to member i, and return the message from each member, by rank.

        A received array may be read-only. A sent array must not change before the next call returns.
        """
        return list(messages)

    def gather_all(self, message: Payload) -> list[Payload]:
        """Send `message` to every member, and return the message from each member, by rank."""
        return self.exchange([message] * self.size)


SINGLE_PROCESS = Communicator()
