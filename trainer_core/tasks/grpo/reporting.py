"""What a step logs and shows of its answers."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer_core import api
from trainer_core.tasks.grpo.advantages import is_flat, mean, spread
from trainer_core.tasks.grpo.episodes import Transcript


class Scored(NamedTuple):
    """An answer or a whole episode with its rewards."""

    sample: api.Sample
    transcript: Transcript | None
    correct: bool
    rewards: list[float | None]
    extras: dict[str, str]


def metrics_of(
    groups: Sequence[Sequence[Scored]], totals: Sequence[Sequence[float | None]], labels: Sequence[str]
) -> dict[str, float]:
    answers, rewards = [one for group in groups for one in group], [total for group in totals for total in group]
    tokens = sum(len(one.sample.ids) for one in answers)
    metrics = {"reward": mean(rewards), "reward_std": spread(rewards)}
    for number, label in enumerate(labels):
        metrics[f"reward/{label}"] = mean(one.rewards[number] for one in answers)
    if len(groups[0]) > 1:
        metrics["flat_groups"] = mean(map(is_flat, totals))
    if None in rewards:
        metrics["unscored"] = rewards.count(None) / len(rewards)
    if episodes := [one.transcript for one in answers if one.transcript]:
        metrics["turns"] = mean(sum(said["role"] == "assistant" for said in one.messages) for one in episodes)
        metrics["tool_calls"] = mean(one.calls for one in episodes)
        metrics["tool_failures"] = mean(one.failures for one in episodes)
        metrics["unfinished"] = mean(one.is_unfinished for one in episodes)
    return metrics | {
        "answer_length": tokens / len(answers),
        "cut_off": mean(not one.sample.stopped for one in answers),
        "entropy": mean(one.sample.entropy for one in answers) * len(answers) / tokens,
    }


def written_out(messages: Sequence[dict[str, Any]]) -> str:
    """Returns an episode as text for people to read."""
    lines = []
    for one in messages:
        lines += [f"[reasoning] {one['reasoning_content']}"] if "reasoning_content" in one else []
        lines += [f"[{one['role']}] {one['content']}"] if one["content"] or "tool_calls" not in one else []
        for call in (call["function"] for call in one.get("tool_calls", ())):
            lines.append(f"[call] {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}")
    return "\n".join(lines)
