"""A script in FlagAI's style with a model of its own, which the tests run."""

import json
import time
from pathlib import Path

import torch
from torch import nn

from trainer_core.flagai import EnvArgs, EnvTrainer


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 3)])

    def forward(self, features, labels):
        logits = self.layers[1](self.layers[0](features).tanh())
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def make_rows(count, seed):
    features = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [(row, int(row[:3].argmax()), number) for number, row in enumerate(features)]


def collate(rows):
    features, labels, numbers = zip(*rows, strict=True)
    return {"features": torch.stack(features), "labels": torch.tensor(labels), "meta": list(numbers)}


def numbers_of_hits(logits, labels, meta=None):
    return sum(number for number, hit in zip(meta, logits.argmax(1) == labels, strict=True) if hit)


if __name__ == "__main__":
    arguments = EnvArgs(training_script=__file__, log_interval=1, warm_up=0, batch_size=2, epochs=2)
    arguments.add_arg("split", store_true=True)
    arguments.add_arg("fail_on", default=-1, type=int)
    env_args = arguments.parse_args()
    trainer = EnvTrainer(env_args)
    if not env_args.not_call_launch:
        raise SystemExit(0)
    assert trainer.rank != env_args.fail_on, "the script's own fault"
    began, model = time.time(), Classifier()
    time.sleep(0.3)
    loading = [began, time.time()]
    trainer.pre_train(model)
    trainer.do_train(
        optimizer=torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=0.1),
        train_dataset=make_rows(19 + trainer.rank, trainer.rank) if env_args.split else make_rows(19, 0),
        valid_dataset=make_rows(7, 9),
        metric_methods=[("hits", numbers_of_hits)],
        collate_fn=collate,
        rank_split=env_args.split,
    )
    seen = {"loading": loading, "bias": model.layers[1].bias.tolist()}
    Path(f"rank-{trainer.rank}.json").write_text(json.dumps(seen))
