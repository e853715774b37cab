"""A plugin whose sampler writes the turns in each row's column `script`, as a server of the user's might."""

import json
import os
import signal

from trainer_core import api
from trainer_core.tasks import Grpo


class Scripted(Grpo):
    def roll_out(self, rows, turn):
        prompts = [self.prompt_of(row) for row in rows]
        self.scripts = {one.columns["number"]: json.loads(one.columns["script"]) for one in prompts}
        self.places = {}
        for row, prompt in zip(turn.numbers, prompts, strict=True):
            for member in range(self.options.group):
                seed = api.derive_seed(self.recipe.seed, "answer", turn.step, row, member)
                own = self.scripts[prompt.columns["number"]]
                self.places |= {api.derive_seed(seed, at): text for at, text in enumerate(own[member % len(own)])}
        return super().roll_out(rows, turn)

    def sample(self, batches, turn):
        def written(seed):
            text = self.places.get(seed, "done")
            ids = self.encoder.fitter.marker.plain(text.removesuffix("..."))
            stopped = not text.endswith("...")
            return api.Sample(ids + [self.tokenizer.eos_id] * stopped, stopped, 1.0)

        return [[[*map(written, seeds)] for _, seeds in batch] for batch in batches]


class Calling(Grpo):
    """Samples for real, and starts two turns in three with a call, which an untrained model would never write."""

    def sample(self, batches, turn):
        call = list(b'<call>{"name": "noise"}</call>')
        written = super().sample(batches, turn)
        return [
            [[one._replace(ids=call * bool(one.ids[0] % 3) + one.ids) for one in group] for group in batch]
            for batch in written
        ]


@api.hookimpl
def trainer_step_finished(record):
    if str(record["step"]) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)


@api.hookimpl
def trainer_register_tasks():
    return {"scripted": Scripted, "calling": Calling}
