"""Talking to the Hugging Face Hub."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILE = re.compile(rf"hf://(?P<repo_id>{_HUB_ID.pattern})(?:@(?P<revision>[^/]+))?/(?P<filename>.*[^/])")


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


def shareable_name(name: str | None) -> str | None:
    """A Hub id, or only the last part of a folder's path. A Windows path is split at either kind of slash."""
    return PureWindowsPath(name).name if name and (Path(name).exists() or not is_hub_id(name)) else name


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


def hub_file(name: object) -> dict[str, Any] | None:
    """The parts of hf://OWNER/NAME[@REVISION]/FILE, or None for any other name."""
    found = _HUB_FILE.fullmatch(name) if isinstance(name, str) else None
    return found.groupdict() if found else None


def local_file(name: str | os.PathLike[str]) -> Path:
    """A file's path. One on the Hub is downloaded, unless it is in the Hub's cache."""
    if not (parts := hub_file(name)):
        return user_path(name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(**parts))
    except Exception as error:
        raise TenorError(
            f"Cannot download {name} ({first_line(error)}). Check the spelling and the connection, and run "
            "`hf auth login` if it is private or gated."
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
        if held and marker not in held:
            raise TenorError(f"{repo_id} holds something that is not a control. Choose a new or empty repository.")
        # For a repository that exists, `create_repo` ignores `private`.
        is_private = api.repo_info(repo.repo_id).private
        if private and not is_private:
            raise TenorError(
                f"{repo_id} exists and is public, so nothing was uploaded. Make it private, name a new one, or pass "
                "private=False to publish."
            )
        if is_private and not private:
            # A new repository has one commit.
            if held or len(api.list_repo_commits(repo.repo_id)) > 1:
                raise TenorError(
                    f"{repo_id} is private, and publishing it would show all its earlier uploads too. Nothing was "
                    "uploaded. Name a new repository, or make this one public on the Hub first."
                )
            api.update_repo_settings(repo.repo_id, private=False)
        api.upload_folder(repo_id=repo.repo_id, folder_path=folder, delete_patterns=outdated)
    except TenorError:
        raise
    except Exception as error:
        raise TenorError(
            f"Could not upload to {repo_id} ({first_line(error)}). Check the name, and run `hf auth login`."
        ) from error
    return str(repo)


def is_url(name: object) -> bool:
    """Where a model is named, a URL is the address of an API."""
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))
