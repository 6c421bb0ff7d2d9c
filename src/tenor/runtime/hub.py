"""Talking to the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from tenor.runtime.errors import TenorError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


def download(name: str, kind: str, *, first: str, rest: list[str], revision: str | None = None) -> Path:
    """Fetch a repository's files that match `rest`, but only if it has the file `first`."""
    if not is_hub_id(name):
        raise TenorError(f"There is no {kind} at {name}. Name its folder, or a Hub id of the form owner/name.")
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        at: dict[str, Any] = {"revision": revision} if revision else {}
        hf_hub_download(name, first, **at)
        return Path(snapshot_download(name, allow_patterns=[first, *rest], **at))
    # The Hub client lets its HTTP library's errors through, and that library changes between releases.
    except Exception as error:
        raise TenorError(
            f"There is no {kind} in a folder {name}, and the Hub gave none by that name ({first_line(error)}). "
            "Check the spelling and the connection, and run `hf auth login` if it is private."
        ) from error


def upload(folder: Path, repo_id: str, *, private: bool, token: str | None, marker: str, outdated: list[str]) -> str:
    """Upload a folder in one commit that also deletes files matching `outdated`. Returns the repository's address.

    A repository that is in use and lacks the file `marker` holds something else, and is refused.
    """
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    try:
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        held = set(api.list_repo_files(repo.repo_id)) - {".gitattributes", "README.md"}
        # For a repository that exists, `create_repo` ignores `private`.
        would_publish = private and not api.repo_info(repo.repo_id).private
        if not would_publish and (not held or marker in held):
            api.upload_folder(repo_id=repo.repo_id, folder_path=folder, delete_patterns=outdated)
            return str(repo)
    except Exception as error:
        raise TenorError(
            f"Could not upload to {repo_id} ({first_line(error)}). Check the name, and run `hf auth login`."
        ) from error
    if would_publish:
        raise TenorError(
            f"{repo_id} exists and is public, so nothing was uploaded. Make it private, name a new one, or pass "
            "private=False to publish."
        )
    raise TenorError(f"{repo_id} holds something that is not a control. Choose a new or empty repository.")
