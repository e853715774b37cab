"""The training loop."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NoReturn

import torch
from torch import nn

from trainer_core.data.batches import fed, micro_batches, read_row
from trainer_core.errors import Problem, RunError, UserError
from trainer_core.evaluate.answers import QuestionSet, answer, mean_scores, score_fault
from trainer_core.evaluate.benchmarks.runner import Benchmarks
from trainer_core.evaluate.loss import evaluate
from trainer_core.launch.job import Job
from trainer_core.launch.signals import StopFlag
from trainer_core.parallel.world import World
from trainer_core.plugins.observer import Record
from trainer_core.plugins.rollout import Rollout
from trainer_core.run import spikes
from trainer_core.run.answers import append_answers
from trainer_core.run.history import History
from trainer_core.run.plan import Plan, training_rows
from trainer_core.run.progress import Progress
from trainer_core.run.schedule import Schedule
from trainer_core.startup.course import Course, Stage, stage_of
from trainer_core.startup.validation import Validation
from trainer_core.train import idling
from trainer_core.train.reporter import Reporter
from trainer_core.train.rollback import Restart, RollBacks
from trainer_core.train.rollouts import Halted, RolloutRunner
from trainer_core.train.saver import Saver
from trainer_core.train.step import Outcome, Stepper, whole_size
from trainer_core.train.stragglers import Pace
from trainer_core.train.usage import profiled, usage


@dataclass(kw_only=True)
class Training:
    job: Job
    stepper: Stepper
    rollouts: RolloutRunner
    model: nn.Module
    flops_per_token: Mapping[Stage, float]
    world: World
    course: Course
    questions: Mapping[Validation, Mapping[str, QuestionSet]]
    roll_backs: RollBacks
    benchmarks: Benchmarks
    plan: Plan
    schedule: Schedule
    progress: Progress
    saver: Saver
    reporter: Reporter
    flag: StopFlag
    fingerprint: Callable[[], str] | None
    is_new_branch: bool
    signal: int = 0
    _history: History = field(init=False)
    _last_good: Progress = field(init=False)
    _pace: Pace = field(init=False)

    def __post_init__(self) -> None:
        self._pace, self._history = Pace(self.world), self.course.history
        if self.progress.step < self.plan.steps:
            self.progress = self.course.first.period.entered(self.progress)

    @property
    def has_finished(self) -> bool:
        patience = self.job.recipe.eval.patience
        is_spent = patience is not None and self.progress.since_best >= patience and not self.progress.bad_steps
        return (is_spent or self.progress.step >= self.plan.steps) and not self._has_come_to_a_change

    @property
    def _has_come_to_a_change(self) -> bool:
        return self.progress.step == self.course.until

    def run(self) -> None:
        """Train to the plan's end or a stop, and leave that step saved."""
        try:
            self._run()
        except Halted as halt:
            self._save_last_good()
            raise halt.cause from None

    def _run(self) -> None:
        recipe = self.job.recipe
        self._last_good = self.progress
        self._check_learning()  # a shorter length may have ended it
        if self.progress.step == 0 and recipe.eval.at_start:
            self._validate()
            self._benchmark()
        if self._would_lose_its_origin():
            self.saver.save(self.progress)
        stop, _ = self._agree()
        with closing(fed(self.stepper.task, self._batches())) as batches:
            while not (stop or self.has_finished or self._has_come_to_a_change):
                self._step(batches)
                step = self.progress.step
                self._check_learning()
                if step == self.plan.steps:
                    self._check_last_step()
                if step == self.plan.steps or self.plan.ends_period(step, recipe.eval.every):
                    self._validate()
                if self.has_finished:
                    self._check_learning()  # eval.patience may have ended it
                    self._evaluate("test")
                if self.has_finished or self.plan.ends_period(step, recipe.eval.benchmark_period):
                    self._benchmark()
                stop, overdue = self._agree()
                overdue &= not self.progress.bad_steps
                is_leaving = stop or self.has_finished or self._has_come_to_a_change
                if self.job.saves and (is_leaving or overdue or self.saver.is_due(self.progress, self.plan)):
                    self.saver.save(self.progress)
                self.saver.poll(self.progress)
        has_diverged = self.progress.diverged and self.has_finished
        self.saver.finish(is_sound=not (self.progress.bad_steps or has_diverged))
        if has_diverged:
            raise RunError(
                f"the validation loss after the last step is not finite, so no model is written. Lower optimizer.lr, "
                f"and go on --from an earlier checkpoint; `trainer export {self.job.folder}` gives these weights"
            )
        if self._has_come_to_a_change and not stop:
            raise Restart(
                f"the run is back at step {self.progress.step}, where it was changed, and takes that change now"
            )

    def _would_lose_its_origin(self) -> bool:
        """A branch that may roll back needs a checkpoint of its own, since its origin's run may prune that one."""
        rules = self.job.recipe.train.spikes
        return self.is_new_branch and bool(self.job.saves and rules and rules.roll_back)

    def step_once(self) -> None:
        """With none of what follows a step in a run."""
        try:
            with closing(self._batches()) as batches:
                self._step(batches)
        except Halted as halt:
            raise halt.cause from None

    def _batches(self) -> Generator[list[Any], None, None]:
        """This replica's micro-batches of each step; or all its rows, for a task that has yet to roll them out."""
        for stage, steps in groupby(
            range(self.progress.step + 1, self.plan.steps + 1), partial(stage_of, self.course.stages)
        ):
            row = training_rows(self.plan, stage.datasets)
            for numbers in map(self.plan.rows_of, steps):
                if stage.task.rolls_out:
                    yield [read_row(stage.task, row, number) for number in numbers]
                else:
                    yield list(micro_batches(stage.task, row, numbers, self.world))

    @property
    def _stage(self) -> Stage:
        """Of the last step."""
        return stage_of(self.course.stages, self.progress.step)

    def _enter(self, stage: Stage) -> None:
        self.saver.wait()
        self.progress = stage.period.entered(self.progress)
        self.stepper, self.saver.task = replace(self.stepper, task=stage.task), stage.task
        if stage.period.compared_since == self.progress.step:
            self.reporter.forget_best()

    def _step(self, batches: Iterator[list[Any]]) -> None:
        started, step = time.perf_counter(), self.progress.step + 1
        if (stage := stage_of(self.course.stages, step)) is not self._stage:
            self._enter(stage)
        lr, scale = self.schedule.rate(step), self.stepper.spec.loss_scale
        scaling = {} if scale.window is None else {"loss_scale": scale.value}
        try:
            parts, problems = next(batches), []
        except UserError as error:
            parts, problems = [], error.problems
        waited = time.perf_counter() - started
        known = None if problems else () if stage.task.rolls_out else parts
        if (size := whole_size(known, self.world, self.job.recipe.train.exact)) is None:
            self._stop_for_bad_data(problems)
        with profiled(self.job, self.world, step):
            most = spikes.ceilings(self.job.recipe.train.spikes, self.progress, self._history.ceilings_at(step))
            is_passed_over = self._history.passes_over(step)
            rollout, is_tried = Rollout(rows=(), size=size), self._tries(step)
            if stage.task.rolls_out and is_tried:
                rollout = self.rollouts.roll_out(stage.task, parts, self.plan.rows_of(step), step)
                rows, size = rollout.rows, rollout.size
                parts = list(micro_batches(stage.task, rows.__getitem__, range(len(rows)), self.world))
            outcome = Outcome(size) if is_passed_over else self.stepper.take(parts, size, step, lr, most)
        self._advance(outcome, lr)
        if is_tried:
            self.progress = idling.counted(self.progress, outcome, rollout.has_signal)
        seconds = time.perf_counter() - started
        self.progress = replace(self.progress, seconds=self.progress.seconds + seconds)
        record = self._record(outcome, seconds, waited) | scaling
        if laggard := self._pace.laggard(step, waited / seconds):
            self.reporter.notice(laggard)
        record |= {name: True for name, is_so in (("spike", outcome.spike), ("passed_over", is_passed_over)) if is_so}
        added = outcome.added | dict(rollout.metrics)
        record |= self._epoch_mean(outcome) | {name: v for name, v in added.items() if name not in record}
        logged = step % self.job.recipe.log.every == 0 or step == self.plan.steps or record["skipped"]
        if (logged := bool(logged or "epoch_loss" in record)) and self.fingerprint:
            record["fingerprint"] = self.fingerprint()
        if logged:
            self._keep_answers(rollout, "train")
        self.reporter.step(record, logged)
        if outcome.spike:
            self.roll_backs.consider(self.progress, most, is_last=step == self.plan.steps)
        if not self.progress.bad_steps:
            self._last_good = self.progress
        elif self.progress.bad_steps >= self.job.recipe.train.max_bad_steps:
            self._give_up()

    def _tries(self, step: int) -> bool:
        return not (self._history.passes_over(step) or self.job.recipe.train.skips(step))

    def _advance(self, outcome: Outcome, lr: float) -> None:
        done, scale = self.progress, self.stepper.spec.loss_scale
        if outcome.spike:
            done = replace(done, first_spike=done.first_spike or done.step + 1)
        if (update := outcome.update) is not None and update.applied:
            scale.grow()
            done = replace(done, updates=done.updates + 1, bad_steps=0)
            done = spikes.after_update(self.job.recipe.train.spikes, done, outcome.loss, update.grad_norm)
        elif update is not None and not (outcome.spike and math.isfinite(update.grad_norm)):
            # No scale can cure a loss that is itself not finite.
            is_cured = scale.shrink() and math.isfinite(outcome.loss)
            done = replace(done, bad_steps=done.bad_steps + (not is_cured))
        self.progress = replace(
            done,
            step=done.step + 1,
            rows=self.plan.rows_of(done.step + 1).stop,
            tokens=done.tokens + outcome.size.tokens,
            label_tokens=done.label_tokens + outcome.size.label_tokens,
            lr=lr,
            loss_scale=None if scale.window is None else scale.value,
            steps_at_scale=scale.good_steps,
        )

    def _epoch_mean(self, outcome: Outcome) -> dict[str, float]:
        """`epoch_loss`, if an epoch ends in this step. A step counts whole toward the epoch in which it begins."""
        total, weight = self.progress.epoch_loss_sum, self.progress.epoch_weight
        if math.isfinite(outcome.loss) and not outcome.spike:
            total, weight = total + outcome.loss * outcome.size.weight, weight + outcome.size.weight
        ended = self.plan.ends_period(self.progress.step, "1 epoch") and weight > 0
        kept = (0.0, 0.0) if ended else (total, weight)
        self.progress = replace(self.progress, epoch_loss_sum=kept[0], epoch_weight=kept[1])
        return {"epoch_loss": total / weight} if ended else {}

    def _record(self, outcome: Outcome, seconds: float, waited: float) -> dict[str, Any]:
        done, flops = self.progress, self.flops_per_token[self._stage]
        return {
            "kind": "train",
            "step": done.step,
            "loss": outcome.loss,
            "lr": done.lr,
            "grad_norm": outcome.update.grad_norm if outcome.update else None,
            "tokens": done.tokens,
            "label_tokens": done.label_tokens,
            "epoch": self.plan.epoch_at(done.rows),
            "tokens_per_s": outcome.size.tokens / seconds,
            "skipped": not (outcome.update and outcome.update.applied),
            **usage(self.world, outcome.size.tokens / seconds * flops, self.stepper.spec.dtype, waited),
            **outcome.metrics,
        }

    def _validate(self) -> None:
        scores = self._evaluate("valid")
        for split in self._stage.validation.splits:
            if split.startswith("valid/"):
                self._evaluate(split)
        self.progress = self.progress.validated(scores.get("loss"), not self._tries(self.progress.step))
        if not self.progress.bad_steps:
            self._last_good = self.progress

    def _evaluate(self, split: str) -> Mapping[str, float]:
        if split not in (held := self._stage.validation).splits:
            return {}
        if held.task.rolls_out:
            rollout = self.rollouts.held_out(held.task, held.splits[split], self.progress.step, split)
            scores = dict(rollout.metrics)
            self._keep_answers(rollout, f"{split}, sampled")
        else:
            scores = evaluate(held.task, self.stepper.engine, self.model, self.world, held.splits[split])
        if split in self.questions[held]:
            scores |= self._answer(self.questions[held][split])
        record: Record = {
            "kind": "eval",
            "step": self.progress.step,
            "split": split,
            **scores,
            "data": held.digest(split),
        }
        self.reporter.evaluation(record)
        return scores

    def _benchmark(self) -> None:
        for record in self.benchmarks.records(self.progress.step, self.plan, self.reporter.notice):
            self.reporter.evaluation(record)

    def _keep_answers(self, rollout: Rollout, split: str) -> None:
        if rollout.answers and self.world.rank == 0:
            append_answers(self.job.folder, self.progress.step, [{**one, "split": split} for one in rollout.answers])

    def _answer(self, asked: QuestionSet) -> dict[str, float]:
        answers = answer(asked, self.rollouts.generator)
        if self.world.rank == 0:
            append_answers(self.job.folder, self.progress.step, answers)
        if fault := score_fault(answers):
            self.reporter.notice(fault)
        return mean_scores(answers)

    def _agree(self) -> tuple[bool, bool]:
        """Whether to stop, and whether a timed save is due. Signals and clocks differ between ranks."""
        job = self.job
        asked = (
            self.reporter.wants_stop
            or (job.stop_at is not None and self.progress.step >= job.stop_at)
            or (job.stop_time is not None and time.time() >= job.stop_time)
        )
        signal, stop, overdue = self.world.max([self.flag.signal, asked, self.saver.is_overdue()])
        self.signal = int(signal)
        return bool(signal or stop), bool(overdue)

    def _save_last_good(self) -> None:
        # Nothing has been applied since then, so the weights are that step's.
        if self.job.saves and self._last_good.step > self.saver.last_step:
            self.saver.save(self._last_good)
        self.saver.finish(is_sound=False)

    def _stop_for_bad_data(self, own: list[Problem]) -> NoReturn:
        first = next(filter(None, self.world.gather([[problem.message, problem.key] for problem in own])))
        self._save_last_good()
        raise UserError(*(Problem(*problem) for problem in first))

    def _give_up(self) -> NoReturn:
        self._save_last_good()
        first, last = self._last_good.step + 1, self.progress.step
        precision = ", train in bf16" if self.stepper.spec.dtype == torch.float16 else ""
        raise RunError(
            f"the loss or gradient was not finite in steps {first} to {last}, so the run stopped with its weights as "
            f"they were after step {first - 1}. See the rows with `trainer batch {self.job.folder / 'recipe.yaml'} "
            f"--step {first}`; then list the steps in train.skip_steps{precision}, or lower optimizer.lr. If those "
            "weights are ruined already, branch from an earlier checkpoint with --from"
        )

    def _check_learning(self) -> None:
        if fault := idling.idle_fault(self.progress, self.has_finished, self.stepper.task):
            self.saver.finish(is_sound=False)
            raise fault

    def _check_last_step(self) -> None:
        if not self.progress.updates:
            fix = "see the loss in metrics.jsonl, and train.skip_steps"
            if self.stepper.spec.dtype == torch.float16:
                fix = "lower train.loss_scale, or train in bf16"
            raise RunError(
                f"all {self.progress.step - self._history.first_step} steps were skipped, so nothing was learned; {fix}"
            )
        if self.progress.bad_steps:
            self._give_up()
