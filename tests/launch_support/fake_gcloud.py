"""A stand-in gcloud. Its bucket is a directory, and its workers run their real start-up script.

$CLOUD/scenario.json has one entry per attempt:
  create_error  what `create` fails with
  states        state records that successive calls of `describe` walk through
  jobs          one shell command per worker, which stands in for `prm run`
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])


def local(url):
    return Path(url.replace("gs://", f"{CLOUD}/buckets/"))


def storage(verb, source, target=None):
    if not local(source).exists():
        sys.exit(f"ERROR: (gcloud.storage.{verb}) One or more URLs matched no objects.")
    if verb == "cp":
        local(target).parent.mkdir(parents=True, exist_ok=True)
        local(target).write_bytes(local(source).read_bytes())
    elif verb == "cat":
        sys.stdout.buffer.write(local(source).read_bytes())
    else:
        print("\n".join(source + name for name in os.listdir(local(source))))


def boot(name, resource):
    for worker, job in enumerate(resource["jobs"]):
        home = CLOUD / "vms" / name / str(worker)
        env = {"PRM_HOME": str(home), "HOSTNAME": f"t1v-n-0-w-{worker}", "FAKE_JOB": job}
        process = subprocess.Popen(
            ["bash", "-c", resource["script"]],
            env={key: os.environ[key] for key in os.environ if key != "HF_TOKEN"} | env,
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        resource["groups"].append(process.pid)


def power_off(resource):
    for group in sorted(resource["groups"], key=lambda group: group == os.getpgrp()):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def queued_resources(verb, name, flags):
    path = CLOUD / "resources" / name
    if verb == "create":
        attempts = json.loads((CLOUD / "scenario.json").read_text())
        resource = {"states": [{"state": "ACTIVE"}], "jobs": [], "groups": []} | attempts.pop(0)
        (CLOUD / "scenario.json").write_text(json.dumps(attempts))
        if "create_error" in resource:
            sys.exit(f"ERROR: (gcloud.compute.tpus.create) {resource['create_error']}")
        resource["script"] = Path(flags["--metadata-from-file"].partition("=")[2]).read_text()
        resource["labels"] = dict([flags["--labels"].split("=")])
    elif not path.exists():
        sys.exit(f"ERROR: (gcloud.compute.tpus.{verb}) NOT_FOUND: {name} was not found")
    else:
        resource = json.loads(path.read_text())
    states = resource["states"]
    if verb == "delete":
        if states[0]["state"] == "PROVISIONING":
            sys.exit("ERROR: FAILED_PRECONDITION: not supported when state is PROVISIONING")
        path.unlink()
        return power_off(resource)
    if verb == "describe":
        nodes = [{"node": {"labels": resource["labels"]}}]
        print(json.dumps({"state": states[0], "tpu": {"nodeSpec": nodes}}))
        resource["states"] = states = states[1:] or states
    if states[0]["state"] == "ACTIVE" and not resource["groups"]:
        boot(name, resource)
    path.write_text(json.dumps(resource))
    if states[0]["state"] == "SUSPENDED":
        power_off(resource)


def main(arguments):
    words = [word for word in arguments if not word.startswith("--")]
    flags = dict(word.partition("=")[::2] for word in arguments if word.startswith("--"))
    with open(CLOUD / "calls.jsonl", "a") as calls:
        fcntl.flock(calls, fcntl.LOCK_EX)
        caller = "worker" if "PRM_HOME" in os.environ else "launcher"
        print(json.dumps([caller, *arguments]), file=calls, flush=True)
        if words[0] == "storage":
            storage(*words[1:])
        elif words[0] == "secrets":
            print((CLOUD / flags["--secret"]).read_text())
        else:
            queued_resources(words[-2], words[-1], flags)


if __name__ == "__main__":
    main(sys.argv[1:])
