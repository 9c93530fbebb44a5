"""One attempt at a job: a queued resource whose workers run it as they boot."""

import dataclasses
import json
import shlex
import time
from dataclasses import dataclass
from importlib import resources
from typing import Any

from prm.errors import UserError
from prm.launch.gcloud import GcloudError, query_gcloud, run_gcloud, upload_bytes
from prm.launch.job import get_cache_directory
from prm.launch.slices import parse_slice

POLL_SECONDS = 20.0
RELEASE_SECONDS = 1800.0
_LABEL = "prm-launch"
_IN_TRANSITION = {"CREATING", "PROVISIONING", "SUSPENDING", "DELETING"}  # These refuse a delete.

# As a service, the job gets its SIGTERM at shutdown while the network is still up.
_STARTUP = """\
#!/bin/bash
mkdir -p "${{PRM_HOME:=/opt/prm}}"
cat >"$PRM_HOME/worker.sh" <<'END_{id}'
{variables}
JOB=({command})
{worker}END_{id}
systemd-run --unit=prm -p After=network-online.target -p KillMode=mixed -p OOMPolicy=continue \\
  -p LimitNOFILE=1048576 -p LimitMEMLOCK=infinity bash "$PRM_HOME/worker.sh"
"""


@dataclass(frozen=True)
class Attempt:
    """Kept in the bucket, so that any machine can watch, resume or stop the job."""

    id: str  # Random, and shared by the attempts of one launch.
    number: int
    workdir: str
    command: list[str]
    code: str
    tpu: str
    zone: str
    project: str
    create_flags: list[str]
    keep: bool
    hf_secret: str

    @property
    def name(self) -> str:
        # Never reused, so that a slow worker cannot delete its slice's replacement.
        return f"prm-{self.id}-{self.number}"

    @property
    def directory(self) -> str:
        return f"{self.workdir}/launch/{self.id}"

    @property
    def hosts(self) -> int:
        return parse_slice(self.tpu).hosts

    def arguments(self, verb: str, *flags: str) -> list[str]:
        place = [f"--zone={self.zone}", f"--project={self.project}"]
        return ["compute", "tpus", "queued-resources", verb, self.name, *place, *flags]


def read_last_attempt(workdir: str, dry_run: bool = False) -> Attempt | None:
    path = f"{workdir}/launch/attempt.json"
    text = query_gcloud("storage", "cat", path, dry_run=dry_run)
    try:
        attempt = Attempt(**json.loads(text)) if text else None
    except ValueError, TypeError:
        raise UserError(f"{path} is not a record that this version of prm wrote") from None
    # A copied run directory must not control the slice of the original.
    return attempt if attempt and attempt.workdir == workdir else None


def render_startup_script(attempt: Attempt) -> str:
    variables = {
        "NAME": attempt.name,
        "ZONE": attempt.zone,
        "PROJECT": attempt.project,
        "ATTEMPT": str(attempt.number),
        "HOSTS": str(attempt.hosts),
        "FOLDER": attempt.directory,
        "CACHE": get_cache_directory(attempt.workdir),
        "KEEP": "1" if attempt.keep else "",
        "SECRET": attempt.hf_secret,
    }
    return _STARTUP.format(
        id=attempt.id,
        variables="\n".join(f"{key}={shlex.quote(value)}" for key, value in variables.items()),
        command=shlex.join(attempt.command),
        worker=resources.files("prm.launch").joinpath("worker.sh").read_text(),
    )


def create_resource(attempt: Attempt, dry_run: bool = False) -> None:
    # The record goes first: there is never a slice that `prm stop` cannot find.
    record = json.dumps(dataclasses.asdict(attempt), indent=2).encode()
    upload_bytes(f"{attempt.workdir}/launch/attempt.json", record, dry_run)
    arguments = attempt.arguments(
        "create",
        f"--node-id={attempt.name}",
        f"--accelerator-type={attempt.tpu}",
        f"--runtime-version={parse_slice(attempt.tpu).runtime}",
        f"--labels={_LABEL}={attempt.id}",
        "--metadata-from-file=startup-script=startup.sh",
        *attempt.create_flags,
    )
    try:
        run_gcloud(
            *arguments,
            files={"startup.sh": render_startup_script(attempt).encode()},
            dry_run=dry_run,
        )
    except GcloudError:
        # A request can get through although its answer is lost, or come from a second watcher.
        if not describe_resource(attempt):
            raise


def describe_resource(attempt: Attempt, dry_run: bool = False) -> dict[str, Any]:
    """The API's state record, which is empty when the resource is gone."""
    text = query_gcloud(*attempt.arguments("describe", "--format=json"), dry_run=dry_run)
    if not text:
        return {}
    resource = json.loads(text)
    nodes = resource.get("tpu", {}).get("nodeSpec", [])
    if [node.get("node", {}).get("labels", {}).get(_LABEL) for node in nodes] != [attempt.id]:
        raise UserError(f"{attempt.name} was not created by this launch, so it is left alone")
    return {"state": "CREATING"} | resource.get("state", {})


def delete_resource(attempt: Attempt, dry_run: bool = False) -> None:
    run_gcloud(*attempt.arguments("delete", "--force", "--async"), dry_run=dry_run)


def release_resource(attempt: Attempt) -> None:
    """Returns once the resource is gone: until then it holds quota, even when dead."""
    deadline, refusals = time.monotonic() + RELEASE_SECONDS, 0
    while state := describe_resource(attempt):
        if time.monotonic() > deadline:
            raise UserError(f"{attempt.name} is still {state['state']}; run `prm stop` later")
        if state["state"] not in _IN_TRANSITION:
            try:
                delete_resource(attempt)
            except GcloudError:
                refusals += 1  # The workers may have got there first.
                if refusals == 3:
                    raise
        time.sleep(POLL_SECONDS / 4)
