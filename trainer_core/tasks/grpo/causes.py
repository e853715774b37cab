"""Explains why a run's rewards have given no gradient."""

import math
from collections.abc import Sequence

from trainer_core.tasks.grpo.advantages import Rewards, is_flat
from trainer_core.tasks.grpo.options import GrpoOptions


class RewardsSeen:
    def __init__(self) -> None:
        self._lowest, self._highest = math.inf, -math.inf
        self._has_uneven_group = self._has_ended_answer = False

    def add(self, groups: Sequence[Rewards], has_ended_answer: bool) -> None:
        known = [reward for group in groups for reward in group if reward is not None]
        self._lowest, self._highest = min([self._lowest, *known]), max([self._highest, *known])
        self._has_uneven_group |= not all(map(is_flat, groups))
        self._has_ended_answer |= has_ended_answer

    def cause(self, options: GrpoOptions) -> str | None:
        """Returns the cause and its fix, or None if the rewards are not the cause."""
        if self._lowest == math.inf:
            return "every reward was None, so none applied to any answer; check the rewards against the rows' columns"
        if not options.environment and not any(reward.weight for reward in options.rewards):
            return "every reward has a weight of 0; raise one in tasks.grpo.rewards"
        limit = "tasks.grpo.max_new_tokens" + (" or data.seq_len" if options.has_episodes else "")
        if options.mask_cut_off and (self._has_uneven_group or not self._has_ended_answer):
            return f"tasks.grpo.mask_cut_off left out every answer with an advantage; raise {limit}"
        if self._has_uneven_group:
            return None
        if self._lowest == self._highest:
            cause = f"all rewards were equal, at {self._lowest:g}"
        else:
            cause = "the rewards within each group were all equal"
        fix = "see the answers in answers.jsonl, and check that the rewards can tell them apart"
        if any(reward.is_function for reward in options.rewards):
            fix += '. For a chat, a function gets each answer as a list, whose text is completion[0]["content"]'
        if not self._has_ended_answer:
            return f"{cause}, and no answer ended within {limit}; raise that, or {fix}"
        return f"{cause}; {fix}"
