"""What passes between a client and the queue on the head, over the one port that a client reaches.

Ray's dashboard takes uploads into its key-value store, and serves the head's logs. So a client writes to the queue by
an upload, and the queue answers in a file among those logs: the board.
"""

from pydantic import BaseModel, Field

BOARD_FILE = "raykiln-queue.json"
ENTRY_PREFIX, WITHDRAWAL_PREFIX = "raykiln-entry-", "raykiln-withdrawal-"
"""Of the uploads. The queue deletes one when it has saved what that says."""
QUEUE_JOB_PREFIX = "raykiln-queue-"


class Board(BaseModel, frozen=True):
    reasons: dict[str, str | None] = Field(default_factory=dict)
    """By the name of each entry, what it waits for. None once it has a Ray job."""
    job_number: int | None = None
    """Of the Ray job that keeps the queue. None on a head that Raykiln started, where the queue is always up."""
