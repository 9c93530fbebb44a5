"""Commands that make models, or plan to."""

import argparse
import contextlib
from collections.abc import Iterator

from prm.cli import options
from prm.cli.options import Args


@contextlib.contextmanager
def _start_job(args: Args) -> Iterator[None]:
    from prm import hosts, runtime

    runtime.configure()
    if not (args.distributed or args.coordinator):
        yield
        return
    with hosts.join_cluster(args.coordinator, args.hosts, args.host_index, args.deadline):
        yield


def run_experiment(args: Args) -> None:
    """Run an experiment, or resume it."""
    from prm.settings import load_config

    config = load_config(args.config, args.overrides)
    with _start_job(args):
        from prm.experiments import runner

        print(runner.run(config, args.workdir)["summary"])


def train_model(args: Args) -> None:
    """Train one model, or resume its training.

    Set any key of the recipe with --config.KEY=VALUE: epochs, max_steps, batch_size,
    learning_rate, dtype, lora_rank, separator, mesh.tensor and others.
    """
    from prm import settings
    from prm.configs import common
    from prm.data.formats import read_problems
    from prm.progress import log_message
    from prm.training.inputs import read_training_data
    from prm.training.recipe import Recipe

    config = common.make_recipe()
    config.mesh = common.make_mesh_section()
    settings.apply_overrides(config, args.overrides)
    sizes = config.mesh.to_dict()
    del config["mesh"]
    recipe = settings.build_dataclass(Recipe, config)
    excluded = read_problems(args.exclude)
    read_options = options.get_read_options(args)
    records = read_training_data(args.objective, args.data, excluded, read_options)
    validation = read_training_data(args.objective, args.validation, options=read_options)
    with _start_job(args):
        from prm.models import sharding
        from prm.training import loop

        mesh = sharding.make_mesh(**sizes)
        loop.train(args.objective, records, args.model, args.output, recipe, mesh, validation)
    log_message(f"Saved {args.output}")


def run_export(args: Args) -> None:
    """Write a model as a directory that transformers loads."""
    from prm.models.export import export_model

    export_model(args.model, args.output, args.dtype)


def print_plan(args: Args) -> None:
    """Size a job for a TPU slice or a GPU, without its weights."""
    import dataclasses

    from prm.launch import plan as planner
    from prm.launch.slices import parse_slice
    from prm.settings import load_config

    hardware = parse_slice(args.tpu) if args.tpu else planner.describe_gpus(args.gpu_gib, args.gpus)
    result = planner.plan(load_config(args.config, args.overrides), hardware, args.utilisation)
    options.print_report(args, dataclasses.asdict(result), lambda _: result.describe())


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--distributed", action="store_true", help="join the pod's other hosts")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="join hosts that you name")
    group.add_argument(
        "--hosts", type=options.parse_positive_int, help="how many, with --coordinator"
    )
    group.add_argument("--host-index", type=int, help="which this is, from 0, with --coordinator")
    group.add_argument(
        "--deadline",
        type=options.parse_positive_int,
        default=3600,
        metavar="SECONDS",
        help="stop if the hosts do not meet for this long (default: %(default)s)",
    )


def add_commands(commands: options.Commands) -> None:
    parser = options.add_command(commands, "run", run_experiment)
    options.add_config(parser)
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="a local or gs:// directory"
    )
    _add_hosts(parser)

    parser = options.add_command(commands, "train", train_model)
    parser.add_argument("objective", choices=("lm", "generator", "orm", "prm"))
    parser.add_argument("data", nargs="+", help="files in any supported format, or tfds:NAME")
    parser.add_argument("--model", required=True, metavar="BASE", help=options.MODEL_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new directory")
    for flag, purpose in [("--validation", "report metrics on"), ("--exclude", "never train on")]:
        parser.add_argument(
            flag,
            nargs="+",
            action="extend",
            default=[],
            metavar="FILE",
            help=f"{purpose} the problems in these files",
        )
    options.add_reading(parser)
    _add_hosts(parser)

    parser = options.add_command(commands, "export", run_export)
    parser.add_argument("model", help=options.MODEL_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")

    parser = options.add_command(commands, "plan", print_plan)
    options.add_config(parser)
    hardware = parser.add_mutually_exclusive_group(required=True)
    hardware.add_argument("--tpu", metavar="TYPE", help="such as v5p-32, v5litepod-64 or v6e-16")
    hardware.add_argument("--gpu-gib", type=float, metavar="GIB", help="one GPU's memory")
    parser.add_argument("--gpus", type=options.parse_positive_int, default=1, help="with --gpu-gib")
    parser.add_argument(
        "--utilisation", type=float, default=0.4, help="share of peak FLOP/s (default: %(default)s)"
    )
    options.add_json(parser)
