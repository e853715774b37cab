"""What a run does when its spikes go on."""

from trainer_core.errors import RunError
from trainer_core.loop.saver import Saver
from trainer_core.processes.job import Job
from trainer_core.processes.world import World, from_first
from trainer_core.timeline.progress import Progress
from trainer_core.timeline.spikes import healthy_until


class RolledBack(Exception):
    """The run folder now ends at an earlier checkpoint, and every rank must start from that again."""


class RollBacks:
    def __init__(self, job: Job, world: World, saver: Saver, earlier: list[dict[str, int]]) -> None:
        self._job, self._world, self._saver, self._earlier = job, world, saver, earlier

    def passes_over(self, step: int) -> bool:
        return any(one["first"] <= step <= one["last"] for one in self._earlier)

    def consider(self, done: Progress, is_last: bool) -> None:
        """After a spike."""
        rules, first, folder = self._job.recipe.train.spikes, done.first_spike, self._saver.folder
        assert rules is not None and first is not None
        count = done.step - first + 1
        # With no update since the last return, the weights are healthy, and the rows are still bad.
        could_help = rules.roll_back and self._job.saves and not self.passes_over(first - 1)
        if could_help and (count >= rules.patience or is_last):
            self._saver.finish(is_sound=False)
            healthy = healthy_until(rules, first)
            if (step := from_first(self._world, lambda: folder.roll_back(healthy, done.step))) is not None:
                raise RolledBack(
                    f"steps {first} to {done.step} were spikes, so the run goes back to step {step}, "
                    f"and will pass over steps {healthy + 1} to {done.step}"
                )
        if count >= rules.window:
            self._saver.finish(is_sound=False)
            raise RunError(
                f"steps {first} to {done.step} were all spikes, so the run stopped. See the rows with `trainer batch "
                f"{folder.path / 'recipe.yaml'} --step {first}`; then list the steps in train.skip_steps, raise "
                "train.spikes.sigma, or go back with --from an earlier checkpoint"
            )
