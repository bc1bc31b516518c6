"""What one request may ask, and how much may wait. Nothing heavy is imported: `--help` reads this."""

from dataclasses import dataclass

MAX_LISTED = 100_000  # candidates in a request, and neighbours of all its new nodes
MAX_ANSWERS = 100_000  # queries times k
MAX_PRODUCTS = 1 << 36  # multiplications of an exact search for more than one query: about two seconds of a core
MAX_FLOATS = 1 << 26  # of the rows that a request gathers
MAX_EXPLAINED = 20  # ids in a request
MAX_EXPLAINED_EDGES = 5_000_000  # times ids, of a network, which runs on the whole graph again for each neighbour
MAX_CONNECTIONS = 1000
HEADER_SECONDS = 10.0  # for a request's headers, from the connection's start or else from their first byte
BODY_SECONDS = 10.0  # for a body to arrive
IDLE_SECONDS = 75.0  # Longer than a load balancer's usual 60, so that it is the one that closes a connection.
FILL_SECONDS = 20.0  # that a search spends on computing the nodes of a stream's version
AHEAD_SECONDS = 3.0  # that start-up spends on computing the answers of trees and blends
WAIT_SECONDS = 5.0  # in the queue
HINT_SHARE, HINT_SECONDS = 0.05, 2.0  # of a core, and in a burst, spent on finding the ids nearest to unknown ones


@dataclass(frozen=True)
class Limits:
    """Those that flags set."""

    max_body: int = 8 << 20
    max_batch: int = 1000
    max_k: int = 1000
    max_queue: int = 64
    index_from: int = 200_000  # rows; 0 for never


class Refused(Exception):
    """A request that gets no answer. The message says why, and what to do."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


class UnknownIds(Refused):
    """The search for ids like the first may read them all, so it is left to whoever answers."""

    def __init__(self, type: str, unknown: list[str | int], example: str | int) -> None:
        self.type, self.unknown, self.first = type, unknown, str(unknown[0])
        self.cause = f"no {type} has the id {self.first[:80]!r}" + f", nor {len(unknown) - 1:,} more" * (
            len(unknown) > 1
        )
        remedy = f'Write ids as they were imported, such as {example!r}, or add "skip_unknown": true.'
        super().__init__(f"{self.cause}. {remedy}", 404)


def check_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refused(f"{count:,} {what} are over the limit of {limit:,}. Ask for less in each request.")
