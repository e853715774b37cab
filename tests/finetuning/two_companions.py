"""A plugin's task with a teacher, a reference and a second teacher."""

from trainer_core import api


class Paths(api.Options):
    teacher: str
    other: str


class Anchored(api.ExampleTask):
    Options = Paths

    def companions(self):
        return {
            "teacher": api.Teacher(self.options.teacher, "tasks.anchored.teacher"),
            "start": api.Reference(),
            "other": api.Teacher(self.options.other, "tasks.anchored.other"),
        }

    def loss(self, model, batch):
        with api.companion(model, "start") as start:
            before = api.token_losses(start, batch)
        with api.companion(model, "other") as other:
            theirs = api.token_losses(other, batch)
        own = api.token_losses(model, batch)
        drift = (own - before).square().sum()
        loss = api.distillation_loss(model, batch).mixed + drift + 0.1 * (own - theirs).square().sum()
        return api.Output(loss, {"drift": drift.detach()})


@api.hookimpl
def trainer_register_tasks():
    return {"anchored": Anchored}
