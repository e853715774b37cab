"""A plugin that writes down what a run does, as lines of JSON in the file that TEST_RECORD names.

The steps in TEST_HARM get a huge gradient.
"""

import json
import os
from pathlib import Path

from trainer_core import hookimpl

models, read = [], []


def write(**event):
    with Path(os.environ["TEST_RECORD"]).open("a") as file:
        file.write(json.dumps(event) + "\n")


def taken():
    rows, read[:] = list(read), []
    return {"rows": len(rows), "tokens": sorted({token for row in rows for token in row} - {0, 256})}


@hookimpl
def trainer_model_built(model):
    models[:] = [model]
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: None if given[0].is_meta else read.extend(given[0].tolist())
    )


@hookimpl
def trainer_before_backward(step, loss):
    return loss * 1e9 if step in json.loads(os.environ["TEST_HARM"]) else None


@hookimpl
def trainer_run_started(run):
    taken()
    write(kind="start", step=run.start_step)


@hookimpl
def trainer_step_finished(record):
    weights = sum(one.double().sum().item() for one in models[0].parameters())
    write(kind="step", step=record["step"], lr=record["lr"], weights=weights, **taken())


@hookimpl
def trainer_eval_finished(record):
    read_now = taken()
    if record["split"] == "valid":
        write(kind="valid", step=record["step"], loss=record["loss"], **read_now)


@hookimpl
def trainer_checkpoint_saved(step):
    write(kind="saved", step=step)
