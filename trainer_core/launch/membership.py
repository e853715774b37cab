"""How an elastic job's nodes agree on a team, through a mailbox and with no node special.

The notes of turn N are `N.join.NODE` from each node that offers itself, `N.team`, which the first to write it decides,
`N.beat.COUNT` while that team works, and `N.end` if it has stopped for good.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from indexed_data.streams import tell
from trainer_core.errors import RunError, UserError
from trainer_core.launch.mailbox import Mailbox

PAUSE, _HASTE = 0.25, 0.05
BEAT = 1.0
_SILENT_POLLS = 60  # counted and not timed, so that an absent store is not taken for an absent team
_SETTLE, _LAST_CALL = 4.0, 0.4


@dataclass(frozen=True)
class Notes:
    names: list[str]

    @property
    def turn(self) -> int:
        """The number of the newest team, or 0 if there is none."""
        return max((int(name.partition(".")[0]) for name in self.names if name.endswith(".team")), default=0)

    def of(self, turn: int, kind: str) -> list[str]:
        return sorted(name for name in self.names if name.split(".")[:2] == [str(turn), kind])

    def joined(self, turn: int) -> list[str]:
        return [name.rpartition(".")[2] for name in self.of(turn, "join")]


class Ended(Exception):
    """Raised when the job ends, or this node is stopped, while the node is waiting to join."""


def gather_team(
    mailbox: Mailbox,
    node: str,
    offer: dict[str, Any],
    after: int,
    sizes: range,
    patience: float,
    is_stopped: Callable[[], object],
) -> tuple[int, dict[str, Any]]:
    """Wait to join a team with a turn later than `after`. Return its turn, and its members' offers in order."""
    deadline, offered_for = time.monotonic() + patience, None
    first_seen: dict[str, float]
    while not is_stopped():
        notes = Notes(mailbox.names())
        if (turn := notes.turn) != offered_for:
            try:
                team = mailbox.read(f"{turn}.team") if turn else {}
            except FileNotFoundError:  # newer teams have cleared it away
                continue
            if node in team and turn > after:
                return turn, team
            was_over = bool(not team or notes.of(turn, "end"))
            beats, silence, first_seen, said = notes.of(turn, "beat"), 0, {}, False
            offered_for = turn
        if beats != (now := notes.of(turn, "beat")):
            beats, silence, deadline = now, -1, time.monotonic() + patience
        silence += 1
        if notes.of(turn, "end") and not was_over and node not in team:
            raise Ended(mailbox.read(f"{turn}.end"))
        joined = notes.joined(turn + 1)
        is_over = was_over or node in team or silence > _SILENT_POLLS or not team.keys().isdisjoint(joined)
        fits = all(theirs["digest"] == offer["digest"] for theirs in team.values())
        if not fits and not is_over and not silence:
            raise UserError(
                "the job that is running in this run_dir has a different recipe; give each node the same command"
            )
        if node not in joined and (fits or is_over):
            mailbox.post(f"{turn + 1}.join.{node}", offer)
        elif is_over:
            chosen = _choice(team, joined, sizes, first_seen)
            if chosen:
                with suppress(FileNotFoundError):
                    mailbox.post(f"{turn + 1}.team", {one: mailbox.read(f"{turn + 1}.join.{one}") for one in chosen})
                continue
            if len(joined) < sizes.start and not said and time.monotonic() - min(first_seen.values()) > _SETTLE:
                said = True
                tell(f"Waiting for more nodes: {len(joined)} of the {sizes.start} that this job needs are here.")
        if time.monotonic() > deadline:
            raise RunError(f"{sizes.start} nodes did not join within train.hang_timeout; start more, or raise it")
        time.sleep(_HASTE if is_over and not said else PAUSE)
    raise Ended(None)


def _choice(earlier: dict[str, Any], joined: list[str], sizes: range, first_seen: dict[str, float]) -> list[str]:
    """Choose the next team, or no nodes while more are likely to join. Earlier members come first, in order."""
    now = time.monotonic()
    waited = [now - first_seen.setdefault(node, now) for node in joined]
    absent = len(earlier.keys() - set(joined))
    is_settled = max(waited) > _SETTLE or (bool(earlier) and (not absent or (absent == 1 and min(waited) > _LAST_CALL)))
    if len(joined) < sizes.start or not (is_settled or (not earlier and len(joined) >= sizes[-1])):
        return []
    return [*(node for node in earlier if node in joined), *(node for node in joined if node not in earlier)][
        : sizes[-1]
    ]
