"""The commands that run a job on TPUs: launch, status, logs and stop."""

import argparse
import contextlib
import json
import os
import shlex
from typing import TYPE_CHECKING

from prm.errors import EXIT_RETRY, UserError

if TYPE_CHECKING:
    from prm.launch.job import Job


def add_commands(commands: argparse._SubParsersAction) -> None:
    def command(name: str, summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument(
            "--workdir", required=True, metavar="gs://...", help="the run directory"
        )
        return parser

    parser = command("launch", "run an experiment on a TPU slice, through preemptions")
    parser.set_defaults(run=_run_launch, capacity="on-demand")
    add = parser.add_argument
    add("--config", required=True, metavar="NAME_OR_FILE[:VARIANT]", help="as for `prm run`")
    add("--tpu", required=True, metavar="TYPE", help="such as v5p-128 or v6e-64")
    add("--zone", help="such as us-east5-a")
    add("--project", help="the cloud project that pays")
    capacity = parser.add_mutually_exclusive_group()
    for kind, summary in [("spot", "cheaper, but preemptible"), ("reserved", "use a reservation")]:
        capacity.add_argument(
            f"--{kind}", dest="capacity", action="store_const", const=kind, help=summary
        )
    add("--retries", type=int, default=10, metavar="N", help="lost slices to replace (default: 10)")
    add("--service-account", metavar="NAME", help="the workers' identity")
    add("--hf-secret", metavar="NAME", help="the secret that holds a Hugging Face token")
    add("--dry-run", action="store_true", help="print every command, or the JobSet; do nothing")
    add = parser.add_argument_group("queued resources").add_argument
    add("--detach", action="store_true", help="queue the job and return; nothing is retried")
    add("--keep", action="store_true", help="keep the slice, and pay for it, until `prm stop`")
    add(
        "--create-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="passed to `queued-resources create`, as in --create-flag=--network=NAME",
    )
    add = parser.add_argument_group("GKE").add_argument
    add("--jobset", nargs="?", const="jobset", metavar="DIR", help="write a JobSet and Dockerfile")
    add("--image", help="the name under which you will push the image")
    add("--reservation", metavar="NAME", help="the nodes' reservation")
    add("--placement-policy", metavar="NAME", help="for TPU7x (default: prm-TOPOLOGY)")

    parser = command("status", "show the state of a launched job")
    parser.set_defaults(run=_print_status)
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("logs", "print the output of a launched job")
    parser.set_defaults(run=_print_logs)
    parser.add_argument("--worker", type=int, metavar="N", help="default: the first to fail, or 0")
    parser.add_argument("--attempt", type=int, metavar="N", help="from 1 (default: the last)")

    parser = command("stop", "end a launched job and release its slice")
    parser.set_defaults(run=_stop_job)
    parser.add_argument("--now", action="store_true", help="do not wait for the job to save")


def _run_launch(args: argparse.Namespace) -> int:
    from prm.launch.job import prepare_job
    from prm.progress import log_message

    misplaced = (
        ["detach", "keep", "create_flag"]
        if args.jobset
        else ["image", "reservation", "placement_policy"]
    )
    for name in misplaced:
        if getattr(args, name):
            rule = "does not go with" if args.jobset else "needs"
            raise UserError(f"--{name.replace('_', '-')} {rule} --jobset")
    if not (args.jobset or (args.zone and args.project)):
        raise UserError("--zone and --project are required, except with --jobset")
    if args.jobset and args.capacity == "reserved" and not args.reservation:
        raise UserError("on GKE, --reserved needs --reservation NAME")
    if args.retries < 0:
        raise UserError("--retries cannot be negative")
    job = prepare_job(args.config, args.tpu, args.workdir, args.overrides)
    if os.environ.get("HF_TOKEN") and not args.hf_secret:
        log_message(
            "HF_TOKEN stays on this machine. For a gated model, see --hf-secret in docs/tpu.md"
        )
    return _write_jobset(job, args) if args.jobset else _queue_job(job, args)


def _queue_job(job: Job, args: argparse.Namespace) -> int:
    from prm.launch.launcher import launch, watch_job
    from prm.launch.status import read_logs
    from prm.progress import log_message

    stop = f"`prm stop --workdir {shlex.quote(job.workdir)}`"
    try:
        attempt = launch(
            job,
            args.zone,
            args.project,
            capacity=args.capacity,
            service_account=args.service_account,
            hf_secret=args.hf_secret,
            create_flags=args.create_flag,
            keep=args.keep,
            dry_run=args.dry_run,
        )
        if args.dry_run:
            return 0
        log_message(f"{attempt.name} runs without this machine from here on; {stop} ends it")
        log_message("Only a running `prm launch` replaces a slice that is lost")
        if args.detach:
            return 0
        status = watch_job(attempt, args.retries)
    except KeyboardInterrupt:
        log_message(f"No longer watching. The job goes on: launch it again to watch, or {stop}")
        return 130
    if status.phase == "failed":
        if not status.exits:
            raise UserError(str(status))
        with contextlib.suppress(UserError):  # The verdict matters more than a missing log.
            log_message("\n".join(read_logs(job.workdir).splitlines()[-30:]))
    log_message(str(status))
    if status.phase == "lost":
        log_message("No retries are left. The same command resumes the job")
    return {"done": 0, "lost": EXIT_RETRY}.get(status.phase, 1)


def _write_jobset(job: Job, args: argparse.Namespace) -> int:
    from prm.launch.jobset import render_jobset, write_jobset
    from prm.progress import log_message

    manifest = render_jobset(
        job,
        args.image,
        spot=args.capacity == "spot",
        reservation=args.reservation,
        placement_policy=args.placement_policy,
        service_account=args.service_account,
        hf_secret=args.hf_secret,
        retries=args.retries,
    )
    if args.dry_run:
        print(manifest, end="")
        return 0
    write_jobset(job, manifest, args.jobset)
    log_message(f"Wrote {args.jobset}/jobset.yaml and {args.jobset}/image/Dockerfile")
    if not args.image:
        log_message("Pass --image with a name in your registry, so that the cluster can pull it")
        return 0
    build = ["docker", "build", "--platform=linux/amd64", f"--tag={args.image}"]
    print(shlex.join([*build, f"{args.jobset}/image"]))
    print(shlex.join(["docker", "push", args.image]))
    print(shlex.join(["kubectl", "apply", "-f", f"{args.jobset}/jobset.yaml"]))
    return 0


def _print_status(args: argparse.Namespace) -> None:
    from prm.launch.status import get_status

    found = get_status(args.workdir)
    exits = {report.worker: report.status for report in found.exits}
    print(json.dumps(vars(found) | {"exits": exits}) if args.json else found)


def _print_logs(args: argparse.Namespace) -> None:
    from prm.launch.status import read_logs

    print(read_logs(args.workdir, args.worker, args.attempt), end="")


def _stop_job(args: argparse.Namespace) -> None:
    from prm.launch.launcher import stop

    print(stop(args.workdir, save=not args.now))
