"""The same job for GKE: a JobSet, and the directory from which its image is built."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from prm.errors import EXIT_RETRY, UserError
from prm.files import PathLike, hash_json, write_bytes
from prm.launch.bundle import PYTHON_VERSION, collect_bundle_files, fingerprint_bundle
from prm.launch.job import Job, get_cache_directory
from prm.launch.status import ABORTED, TERMINATED

_HEADER = "# Written by `prm launch --jobset`.\n"


def render_jobset(
    job: Job,
    image: str | None = None,
    *,
    spot: bool = False,
    reservation: str | None = None,
    placement_policy: str | None = None,
    service_account: str | None = None,
    hf_secret: str | None = None,
    retries: int = 10,
) -> str:
    """The JobSet, as YAML."""
    hardware = job.hardware
    if hardware.gke_accelerator == "tpu7x" and hardware.hosts > 1:
        placement_policy = placement_policy or f"prm-{hardware.topology}"
    selectors = {
        "gke-tpu-accelerator": hardware.gke_accelerator,
        "gke-tpu-topology": hardware.topology,
        "gke-spot": "true" if spot else None,
        "reservation-name": reservation,
        "placement-policy-name": placement_policy,
    }
    env: list[dict[str, Any]] = [
        {
            "name": "JAX_COMPILATION_CACHE_DIR",
            "value": _escape_variables(get_cache_directory(job.workdir)),
        }
    ]
    if hf_secret:
        source = {"secretKeyRef": {"name": hf_secret, "key": "token"}}
        env.append({"name": "HF_TOKEN", "valueFrom": source})
    container = {
        "name": "prm",
        "image": image or f"prm:{fingerprint_bundle(collect_bundle_files(job.config_file))}",
        "command": [_escape_variables(word) for word in job.command],
        "env": env,
        "resources": {"limits": {"google.com/tpu": hardware.chips // hardware.hosts}},
    }
    pod = {
        "restartPolicy": "Never",
        "shareProcessNamespace": True,  # As process 1, the job would not end by its signals.
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "terminationGracePeriodSeconds": 300,
        "serviceAccountName": service_account or "default",
        "nodeSelector": {f"cloud.google.com/{k}": v for k, v in selectors.items() if v},
        "containers": [container],
    }
    # A pod that is counted exceeds the backoff limit, and the JobSet restarts. A crash ends it.
    crash = {"operator": "NotIn", "values": [EXIT_RETRY, ABORTED, TERMINATED]}
    rules = [
        {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": crash},
    ]
    workers = {
        "parallelism": hardware.hosts,
        "completions": hardware.hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": rules},
        "template": {"spec": pod},
    }
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    no_restart = {
        "name": "crash",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    manifest = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        # Named for its directory, so that a cluster never runs two jobs in one.
        "metadata": {"name": f"prm-{hash_json(job.workdir)[:8]}", "annotations": exclusive},
        "spec": {
            "failurePolicy": {"maxRestarts": retries, "rules": [no_restart]},
            "replicatedJobs": [{"name": "slice", "replicas": 1, "template": {"spec": workers}}],
        },
    }
    return _HEADER + yaml.safe_dump(manifest, sort_keys=False)


def write_jobset(job: Job, manifest: str, directory: PathLike) -> None:
    """Writes jobset.yaml, and under image/ the Dockerfile with everything that it copies."""
    path, image = Path(directory, "jobset.yaml"), Path(directory, "image")
    ours = path.is_file() and path.read_text().startswith(_HEADER)
    if not ours and (path.exists() or image.exists()):
        raise UserError(
            f"{directory} has a jobset.yaml or image of its own; choose another directory"
        )
    files = collect_bundle_files(job.config_file)
    files["Dockerfile"] = files["prm/launch/Dockerfile"].replace(
        b"ARG PYTHON_VERSION", f"ARG PYTHON_VERSION={PYTHON_VERSION}".encode()
    )
    write_bytes(path, manifest.encode())
    shutil.rmtree(image, ignore_errors=True)  # No module that has since been removed may stay.
    for name, content in files.items():
        write_bytes(image / name, content)


def _escape_variables(text: str) -> str:
    """Kubernetes would expand $(NAME)."""
    return text.replace("$", "$$")
