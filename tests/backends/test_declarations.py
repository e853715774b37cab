"""An engine declares its optional methods."""

import pytest

from tests.harness.runs import ROOT, Tiny
from trainer_core.errors import UserError


def test_an_undeclared_method_is_refused_with_the_upgrade_step(tmp_path):
    source = (ROOT / "tests/backends/planted.py").read_text()
    plugin = tmp_path / "undeclared.py"
    plugin.write_text(source.replace("    can_gather = True\n    shows_gradients = True\n", ""))
    step = "Set `can_gather = True` and `shows_gradients = True` on the class PlantedEngine"
    with pytest.raises(UserError, match=step):
        Tiny(tmp_path, env="planted", plugins=[str(plugin)]).fit()


def test_an_engine_that_shows_no_gradients_still_shows_its_weights(tmp_path):
    tiny = Tiny(tmp_path, env="local-sgd", plugins=[str(ROOT / "tests/backends/local_sgd.py")])
    record = tiny.fit(stop_at=1, log={"layers": True, "every": 1})[0]
    assert record["update_norm/lm_head"] > 0 and "grad_norm/lm_head" not in record
