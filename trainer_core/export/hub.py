"""Uploads an export to the Hugging Face hub, in one commit."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from trainer_core.errors import RunError, UserError
from trainer_core.recipe.secrets import text_without_secrets

# If an earlier upload left these files, they would be loaded instead of the new model's, or on top of them.
_OF_A_MODEL = re.compile(
    r"(adapter_)?model[^/]*\.safetensors(\.index\.json)?|(adapter_|base_)?config\.json|base_in_nf4\.json"
)


class Repository:
    def __init__(self, name: str, public: bool) -> None:
        """Checks the name, the token and the repository's visibility. It changes nothing on the hub."""
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UserError(f"--push {name} is not a repository's name; write it as USER/MODEL") from None
        if not (token := get_token()):
            raise UserError("--push needs a token with write access; run `hf auth login`, or set HF_TOKEN")
        self._token, self._api, self.is_public = token, HfApi(token=token), public
        with self._failing_as(UserError, "the hub did not confirm your token"):
            user = self._api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise UserError("this token is read-only; give `hf auth login` or HF_TOKEN one with write access")
        self.name = name if "/" in name else f"{user['name']}/{name}"
        self._files()

    def _files(self) -> list[str]:
        with self._failing_as(UserError, f"cannot look up {self.name}"):
            try:
                found = self._api.model_info(self.name)
            except RepositoryNotFoundError:
                return []
        if not found.private and not self.is_public:
            raise UserError(f"{self.name} is public; add --public to publish this model, or name a new repository")
        if found.private and self.is_public:
            raise UserError(f"{self.name} is private; leave out --public, or make it public on the hub first")
        return [file.rfilename for file in found.siblings or ()]

    def upload(self, files: Mapping[str, Path | bytes], message: str, notice: Callable[[str], None]) -> str:
        """Returns the repository's address."""
        replaces = any(map(_OF_A_MODEL.fullmatch, files))
        stale = [name for name in self._files() if replaces and _OF_A_MODEL.fullmatch(name) and name not in files]
        with self._failing_as(RunError, f"cannot upload to {self.name}"):
            address = self._api.create_repo(self.name, private=not self.is_public, exist_ok=True)
            changes: list[CommitOperation] = [CommitOperationAdd(*file) for file in files.items()]
            changes += map(CommitOperationDelete, stale)
            self._api.create_commit(self.name, changes, commit_message=message)
        if stale:
            notice(f"deleted the earlier model's {', '.join(stale)} from the repository; its history keeps them")
        return text_without_secrets(str(address))

    @contextmanager
    def _failing_as(self, kind: type[Exception], what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client, its HTTP library and its uploader each raise their own
            cause = text_without_secrets(" ".join(str(error).replace(self._token, "TOKEN").split()))[:400]
            raise kind(f"{what} ({cause}); check your connection, and the token's write access") from None
