"""One export from start to end: it is written, checked, given its name, uploaded and scored."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from indexed_data.errors import DataError
from indexed_data.streams import say
from trainer_core.errors import RunError, UserError
from trainer_core.export.gguf.quantizer import LLAMA_CPP_TYPES, OWN_TYPE, quantize
from trainer_core.export.merging import has_quantized_base, on_original_base
from trainer_core.export.model_card import hub_base, model_card
from trainer_core.export.safetensors import export_model, is_adapter
from trainer_core.export.staging import names_a_file, staged
from trainer_core.files import size_in_words
from trainer_core.jobs.export_check import check_export
from trainer_core.jobs.trained import recipe_of
from trainer_core.model.precision import settled_precision
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.startup.devices import DTYPES

if TYPE_CHECKING:
    from trainer_core.export.hub import Repository

_EVALUATE = "run `trainer eval` on the merged model with data.valid=PATH"


@dataclass(frozen=True, kw_only=True)
class Export:
    manifest: Manifest
    earlier: Sequence[Manifest]
    """The checkpoints to average it with."""
    is_moving_average: bool
    merge: bool
    base: str | None
    """Where the base is, if it has moved."""
    into_original: bool
    is_gguf: bool
    precision: str
    """A value of `--precision` or of `--quantize`."""
    shard_bytes: int
    check: bool

    def run(self, output: Path, is_kept: bool = True, repository: Repository | None = None) -> None:
        """`is_kept` is false if `output` is only the staging place of an upload."""
        if repository and self._as_adapter and not hub_base(self.manifest):
            raise UserError("this adapter's base is a local folder, which no one on the hub could load; add --merge")
        export = self._settled()
        files: dict[str, Path] = {}
        try:
            with staged(output, files) as scratch:
                verdict = export._write_and_check(scratch / (output.name if names_a_file(output) else "model.gguf"))
        except OSError as error:
            raise UserError(f"cannot write {output}: {error}; choose an --output that has room") from None
        what = self._in_words()
        how = f"in {export.precision} ({size_in_words(sum(file.stat().st_size for file in files.values()))})"
        if is_kept:
            beside = f", and {files['Modelfile']} for Ollama" if output.is_file() else ""
            say(f"Wrote {what} to {output} {how}{beside}")
        if verdict:
            say(verdict, flush=True)
        if repository:
            address = self._upload(repository, files, export.precision)
            say(f"Uploaded {what} to {address} {how}, where it is {'public' if repository.is_public else 'private'}")
        if self.check and self.merge and has_quantized_base(self.manifest):
            self._report_losses(export.manifest, fits_in_memory=verdict is not None)

    @property
    def _as_adapter(self) -> bool:
        return is_adapter(self.manifest) and not self.merge

    @property
    def _changes_base(self) -> bool:
        return self.into_original and has_quantized_base(self.manifest)

    def _settled(self) -> Export:
        """Returns this export with the precision and the base that its flags stand for."""
        export = self
        if self.into_original and not is_adapter(self.manifest):
            raise UserError("--base original is for an adapter, and this run trained the whole model; remove the flag")
        if self._changes_base:
            *earlier, manifest = (on_original_base(one, self.base) for one in (*self.earlier, self.manifest))
            export = replace(export, manifest=manifest, earlier=earlier)
        if self.precision == "base":
            start = recipe_of(self.manifest, self.base).model
            export = replace(export, precision=settled_precision("base", start, "--precision base"))
        return export

    def _write_and_check(self, gguf_file: Path) -> str | None:
        if self.precision not in LLAMA_CPP_TYPES:
            written = self._write(gguf_file)
            return self._checked(written, written if self.precision == OWN_TYPE else None)
        # The fp16 file is checked too, since a fault could hide in the rounding of a few bits.
        wide = replace(self, precision="fp16")
        with tempfile.TemporaryDirectory(dir=gguf_file.parent) as folder:
            written = wide._write(Path(folder, gguf_file.name))
            quantize(written, gguf_file, self.precision, _note)
            written.with_name("Modelfile").rename(gguf_file.with_name("Modelfile"))
            return wide._checked(written, gguf_file)

    def _write(self, gguf_file: Path) -> Path:
        """Returns `gguf_file`, or for safetensors the folder that contains that path."""
        if self.is_gguf:
            from trainer_core.export.gguf.export import export_gguf

            export_gguf(self.manifest, gguf_file, self.precision, self.base, _note, self.earlier)
            return gguf_file
        export_model(
            self.manifest,
            gguf_file.parent,
            DTYPES[self.precision],
            self.shard_bytes,
            merge=self.merge,
            base_path=self.base,
            notice=_note,
            earlier=self.earlier,
        )
        return gguf_file.parent

    def _checked(self, written: Path, quantized: Path | None) -> str | None:
        if not self.check:
            return None
        return check_export(self.manifest, written, self.precision, self.base, _note, self.earlier, quantized)

    def _in_words(self) -> str:
        manifest, step = self.manifest, self.manifest.progress.step
        what = f"the adapter of step {step}" if self._as_adapter else f"step {step}"
        if manifest.from_folder:
            what = "the adapter" if self._as_adapter else "the merged model" if is_adapter(manifest) else "the model"
        if self.is_moving_average:
            what = f"the moving average up to step {step}"
        if self.earlier:
            what = f"the mean of steps {', '.join(str(one.progress.step) for one in self.earlier)} and {step}"
        return f"{what} on the original base" if self._changes_base else what

    def _upload(self, repository: Repository, files: dict[str, Path], precision: str) -> str:
        library = "gguf" if self.is_gguf else "peft" if self._as_adapter else "transformers"
        what, weights = self._in_words(), precision
        if self.earlier or self.is_moving_average:
            weights += f", {what}; the results are those of the last step's own weights"
        elif self._changes_base:
            weights += f", {what}; training and its results used the 4-bit base"
        card = model_card(self.manifest, repository.name.partition("/")[2], library, weights)
        return repository.upload({**files, "README.md": card.encode()}, f"Upload {what} in {precision}", _note)

    def _report_losses(self, exported: Manifest, fits_in_memory: bool) -> None:
        """Prints the held-out loss of a QLoRA adapter on the 4-bit base, and on the original if that was chosen."""
        bases = {"the 4-bit base, as trained": self.manifest}
        if self._changes_base:
            bases["the original base"] = exported
        try:
            if self.earlier or self.manifest.from_folder:
                raise UserError(f"{'a mean' if self.earlier else 'a folder'} has no held-out rows; {_EVALUATE}")
            for name, manifest in bases.items():
                say(f"Held-out loss on {name}: {_held_out_loss(manifest, self.base, fits_in_memory):.4f}", flush=True)
        except (UserError, DataError, RunError) as error:  # the export is complete, and stays
            _note(f"the held-out loss is not reported: {error}")


def _held_out_loss(manifest: Manifest, base: str | None, fits_in_memory: bool) -> float:
    """Returns the loss that `trainer eval` gives, on the run's own kind of device."""
    from trainer_core.jobs.scoring import score_checkpoint

    recipe, held = recipe_of(manifest, base), manifest.period.held_out
    if held is not None and held.digest is None:
        raise UserError(f"the run has no validation data; {_EVALUATE}")
    if not fits_in_memory and (recipe.device == "cpu" or not torch.cuda.is_available()):
        raise UserError(f"the model was not loaded here; {_EVALUATE}")
    without_benchmarks = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"benchmarks": []})})
    records, _ = score_checkpoint(without_benchmarks, manifest, nproc=None)
    if (loss := records[0].get("loss")) is None:
        raise UserError("the run's task gives no finite loss on its held-out rows")
    return float(loss)


def _note(text: str) -> None:
    say(f"note: {text}")
