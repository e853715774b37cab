from trainer_core import hookimpl


@hookimpl
def trainer_before_backward(step, loss):
    return loss * 50 if step in (13, 14) else None


def low(completion_ids, **_):
    return [-sum(ids) / 1000 for ids in completion_ids]
