"""The tests that every backend must pass. See docs/guides/backends.md."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

from trainer_core.conformance.case import TrainingCase, require
from trainer_core.conformance.engine_checks import CLIP_VALUE, broken_promises
from trainer_core.conformance.reference import bits_of
from trainer_core.plugins.backend import Backend
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.explain import validated

MakeCase = Callable[..., TrainingCase]


class BackendConformance:
    """The pytest tests that every backend must pass. They train a tiny Llama and compare it with plain PyTorch.

    Subclass it under a name that starts with `Test`, and set `env`. See
    [the conformance kit](../guides/backends.md#the-conformance-kit).
    """

    env: ClassVar[str]
    """The name under which the backend is registered."""
    options: ClassVar[Mapping[str, Any]] = {}
    """The backend's options, as a recipe would set them under `backends.NAME`."""
    plugins: ClassVar[Sequence[str]] = ()
    """The modules or files to load, for a backend that is not installed with an entry point."""
    device: ClassVar[str] = "cpu"
    """The device type to test on, `cpu` or `cuda`. With `cuda`, no test uses more ranks than there are GPUs."""

    @pytest.fixture
    def make_case(self, tmp_path: Path) -> MakeCase:
        """The fixture that creates a test's model and recipe. It skips a precision that the backend's `limits`
        names."""

        def make(precision: str = "fp32", **settings: Any) -> TrainingCase:
            if reason := self._backend().limits().get(precision):
                pytest.skip(f"declared: {reason}")
            keys = {"env": self.env, "backends": {self.env: dict(self.options)}, "plugins": list(self.plugins)}
            return TrainingCase(
                folder=tmp_path, backend=keys | {"device": self.device}, precision=precision, **settings
            )

        return make

    def test_each_method_of_the_engine(self, make_case: MakeCase) -> None:
        """Calls the engine's methods directly, and compares every update with torch's AdamW."""
        backend = self._backend()
        settings = {"frozen": ["layers.0.mlp"], "clip_value": None if "clip_value" in backend.limits() else CLIP_VALUE}
        precisions = [precision for precision in ("fp32", "fp16", "bf16") if precision not in backend.limits()]
        cases = [make_case(precision, **settings) for precision in precisions]
        if backend.why_not_exact() is None:
            cases.append(make_case(precisions[-1], exact=True, **settings))
        broken = [promise for found in broken_promises(cases, self._ranks(2)) for promise in found]
        require(not broken, "\n".join(broken))

    @pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
    def test_equal_losses_and_gradient_norms(self, make_case: MakeCase, precision: str) -> None:
        """Checks that a run on two replicas matches plain PyTorch, in each precision."""
        case = make_case(precision)
        case.assert_matches_reference(case.launch(self._ranks(2)), f"7 rows on 2 replicas, {precision}")

    def test_a_rank_with_no_row(self, make_case: MakeCase) -> None:
        """Checks a run whose global batch has fewer rows than there are replicas."""
        case = make_case(global_batch=2, steps=6)
        case.assert_matches_reference(case.launch(self._ranks(3)), "2 rows on 3 replicas")

    def test_many_micro_batches(self, make_case: MakeCase) -> None:
        """Checks that gradients stay accurate when they are accumulated over 64 micro-batches."""
        precision = "fp32" if "bf16" in self._backend().limits() else "bf16"
        case = make_case(precision, global_batch=127, micro_batch=1, steps=2)
        case.assert_matches_reference(case.launch(self._ranks(2)), f"64 micro-batches a step, {precision}")

    def test_tied_and_frozen_weights(self, make_case: MakeCase) -> None:
        """Checks a run with tied embeddings and some frozen layers."""
        case = make_case(tied=True, frozen=["layers.0", "layers.1.mlp.up_proj"], steps=10)
        case.assert_matches_reference(case.launch(self._ranks(2)), "tied embeddings and frozen weights")

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    def test_overflow_on_one_rank_then_a_resume_on_more(self, make_case: MakeCase, precision: str) -> None:
        """Checks that an overflow on one rank skips the step on all ranks, and that the run resumes on more ranks."""
        case = make_case(precision, overflow_steps=[1, 4], steps=14)
        case.launch(self._ranks(2), stop_at=6)
        records = case.launch(self._ranks(3))
        case.assert_matches_reference(records, f"overflows, then a resume from 2 replicas on 3, {precision}")

    def test_muon_then_a_resume_on_more(self, make_case: MakeCase) -> None:
        """Checks a run with Muon that resumes on more ranks, unless the backend lists `whole_tensor_optimizers` as a
        limit."""
        if reason := self._backend().limits().get("whole_tensor_optimizers"):
            pytest.skip(f"declared: {reason}")
        case = make_case(muon=True, frozen=["layers.1.mlp.up_proj"], overflow_steps=[2], steps=8)
        case.launch(self._ranks(2), stop_at=4)
        case.assert_matches_reference(case.launch(self._ranks(3)), "Muon, with a resume from 2 replicas on 3")

    def test_a_resume_is_exact_with_dropout(self, make_case: MakeCase) -> None:
        """Checks on a CPU that a resumed run with dropout is bitwise identical to an uninterrupted one."""
        case = make_case("fp32" if "fp16" in self._backend().limits() else "fp16", dropout=0.2, steps=10)
        if self.device != "cpu":
            pytest.skip("exact to the bit on a CPU only")
        ranks = self._ranks(3 if self._backend().ranks_per_replica() == 1 else 1, like_one_process=False)
        case.launch(ranks, stop_at=5)
        runs = case.launch(ranks), case.launch(ranks, run="unbroken")
        resumed, unbroken = ([(record["loss"], record["grad_norm"]) for record in run] for run in runs)
        require(resumed == unbroken, f"a resume on the same layout is exact: {resumed} against {unbroken}")
        expected = case.stored("unbroken")
        for (name, kind), tensor in case.stored().items():
            require(torch.equal(tensor, expected[name, kind]), f"a resume is exact: {name}'s {kind} differs")

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    def test_an_exact_run_has_the_same_bits_on_any_ranks(self, make_case: MakeCase, precision: str) -> None:
        """Checks that `train.exact` gives the same bits on one, two and three replicas, if the backend supports it."""
        if reason := self._backend().why_not_exact():
            pytest.skip(f"declared: {reason}")
        case = make_case(precision, exact=True, dropout=0.2, tied=True, overflow_steps=[3], steps=8)
        case.launch(self._ranks(2), stop_at=4)
        moved, alone = bits_of(case.launch(self._ranks(3))), bits_of(case.launch(self._ranks(1), run="alone"))
        first = next((ours[0] for ours, theirs in zip(moved, alone, strict=True) if ours != theirs), None)
        require(first is None, f"an exact run has one rank's bits on two and three ({precision}): step {first} differs")

    def _backend(self) -> Backend:
        found = Registry(self.plugins).find("backends", self.env, "env")
        backend: Backend = found(validated(found.Options, dict(self.options), f"backends.{self.env}"))
        return backend

    def _ranks(self, replicas: int, like_one_process: bool = True) -> int:
        if like_one_process and self._backend().replicas_differ():
            replicas = 1
        size = self._backend().ranks_per_replica()
        if self.device == "cuda":
            replicas = min(replicas, torch.cuda.device_count() // size)
        if not replicas:
            pytest.skip(f"needs {size} GPUs")
        return replicas * size
