"""Calls of gcloud. No shell reads them, and a dry run prints them instead."""

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from prm.errors import UserError

TIMEOUT_SECONDS = 600


class GcloudError(UserError):
    """gcloud refused a command, or could not reach the cloud."""


def run_gcloud(
    *arguments: str, files: Mapping[str, bytes] | None = None, dry_run: bool = False
) -> str:
    """Runs gcloud in a directory that holds `files`, and returns its output."""
    command = ["gcloud", *arguments, "--quiet"]
    if dry_run:
        print(shlex.join(command))
        return ""
    with TemporaryDirectory() as directory:
        for name, content in (files or {}).items():
            Path(directory, name).write_bytes(content)
        try:
            result = subprocess.run(
                command,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise UserError("gcloud is not on PATH: install the Google Cloud CLI") from None
        except subprocess.TimeoutExpired:
            raise GcloudError(f"no answer from `{shlex.join(command)}`") from None
    if result.returncode:
        cause = result.stderr.decode(errors="replace").split("ERROR: ", 1)[-1]
        raise GcloudError(" ".join(cause.split()) or f"`{shlex.join(command)}` failed")
    return result.stdout.decode(errors="replace")


def query_gcloud(*arguments: str, dry_run: bool = False) -> str:
    """The output of a command that reads something, or "" if there is no such thing."""
    try:
        return run_gcloud(*arguments, dry_run=dry_run)
    except GcloudError as error:
        if "NOT_FOUND" in str(error) or "matched no objects" in str(error):
            return ""
        raise


def upload_bytes(url: str, content: bytes, dry_run: bool = False) -> None:
    name = url.rpartition("/")[2]
    run_gcloud("storage", "cp", name, url, files={name: content}, dry_run=dry_run)
