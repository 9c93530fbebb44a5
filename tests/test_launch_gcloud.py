"""The real gcloud accepts the launcher's and the workers' commands, against a loopback API."""

import os
import shutil
import subprocess
import threading

import pytest
from launch_support.mock_api import MockApi

from prm.launch import resource
from prm.launch.gcloud import GcloudError
from prm.launch.job import Job
from prm.launch.launcher import launch, watch_job
from prm.launch.slices import parse_slice

pytestmark = pytest.mark.skipif(not shutil.which("gcloud"), reason="needs gcloud on PATH")
JOB = Job(parse_slice("v5e-8"), "gs://bucket/a run", ["prm", "run"], None)


@pytest.fixture
def api(tmp_path, monkeypatch):
    with MockApi() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(resource, "POLL_SECONDS", 0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_job_from_request_to_release(api, tmp_path):
    attempt = launch(
        JOB,
        "us-west4-a",
        "project",
        capacity="spot",
        service_account="workers@example.com",
        hf_secret="token",
        create_flags=["--runtime-version=newer"],
    )
    (request,) = api.created
    node = request["tpu"]["nodeSpec"][0]["node"]
    assert "spot" in request
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v5litepod-8", "newer")
    assert node["serviceAccount"]["email"] == "workers@example.com"
    assert resource.describe_resource(attempt) == {"state": "ACTIVE"}

    # Boot the worker, with stand-ins for systemd and the installer only.
    programs = {
        "systemd-run": 'while [[ $1 != bash ]]; do shift; done; exec "$@"',
        "python3": "mkdir -p .uv/bin; ln -s /usr/bin/true .uv/bin/uv",
        "prm": 'echo "token of ${#HF_TOKEN} letters"',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PRM_HOME": str(tmp_path / "vm"),
        "HOSTNAME": "t1v-n-0-w-0",
        "PRM_POLL_SECONDS": "2",
        "PRM_GRACE_SECONDS": "0",
    }
    subprocess.run(["bash", "-c", node["metadata"]["startup-script"]], env=env, check=True)

    assert api.deleted == [(attempt.name, "true")], (tmp_path / "vm/log").read_text()
    assert b"token of 6 letters" in api.objects[f"a run/launch/{attempt.id}/log.1.0"]
    assert resource.read_last_attempt(JOB.workdir) == attempt
    assert watch_job(attempt).phase == "done"


def test_a_reserved_slice_and_a_quota_error(api):
    attempt = resource.Attempt(
        "0", 1, JOB.workdir, [], "", "v4-8", "us-central2-b", "project", ["--reserved"], False, ""
    )
    resource.create_resource(attempt)
    assert "reserv" in str(api.created[0])  # The field depends on gcloud's version.
    resource.delete_resource(attempt)
    assert not api.resources
    api.quota = False
    with pytest.raises(GcloudError, match="Quota limit"):
        resource.create_resource(attempt)
