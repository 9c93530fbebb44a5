import collections
import csv
import json
import os
import signal
import socket

import numpy as np
import pytest
from etils import epath
from support import (
    assert_usage_error,
    get_output,
    get_report,
    make_solutions,
    read_jsonl,
    read_logged_metric,
    run_command,
    snapshot_files,
    start_process,
    wait_for_exit,
    wait_for_path,
    write_jsonl,
)

from prm import settings
from prm.config_schema import parse_config
from prm.data.records import make_ratings
from prm.errors import UserError
from prm.experiments import runner
from prm.experiments.run import Run
from prm.experiments.run_directory import open_run_directory
from prm.labels import rollouts
from prm.models import sharding
from prm.world import arithmetic

SMOKE = ("run", "--config", "figure4:smoke", "--config.rounds=2", "--workdir")


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    directory = tmp_path_factory.mktemp("figure4") / "run"
    wait_for_exit(start_process(*SMOKE, directory))
    return directory


def test_a_run_folder_has_everything(smoke):
    for name in (
        "figure4.png",
        "figure4.pdf",
        "config.json",
        "problems/test.jsonl",
        "models/teacher",
    ):
        assert (smoke / name).exists()
    points = list(csv.DictReader((smoke / "points.csv").read_text().splitlines()))
    sizes = collections.defaultdict(set)
    for point in points:
        sizes[point["series"]].add(int(point["samples"]))
    uniform = dict.fromkeys(["process", "outcome_teacher", "outcome_answer"], frozenset({1, 2, 5}))
    assert sizes == uniform | {"process_active": {2, 3, 6}} and len(points) == 24
    results = json.loads((smoke / "results.json").read_text())
    assert results["efficiency"]["slope"] == pytest.approx(
        get_report("efficiency", smoke / "points.csv")["slope"]
    )
    page = (smoke / "report.html").read_text()
    assert "first wrong step" in page and 'src="http' not in page
    verdicts = [finding["is_supported"] for finding in results["findings"]]
    assert len(verdicts) == 8 and page.count(">Supported:") == sum(verdicts)


def test_the_reported_accuracy_is_what_the_commands_give(smoke, tmp_path):
    pool = write_jsonl(
        tmp_path / "pool",
        [r for p in sorted(smoke.glob("stages/test_pool/*.jsonl")) for r in read_jsonl(p)],
    )
    get_output("score", smoke / "models/process-5-seed1", pool, "-o", pool)
    accuracy = get_report("eval", pool, "--n", 20)["accuracy"]["prm"][0]
    assert f"process,5,1,{accuracy:.6f}" in (smoke / "points.csv").read_text()


def test_rounds_rescore_and_never_choose_a_sample_twice(smoke):
    def bought(name):
        return [
            r
            for path in sorted(smoke.glob(f"stages/labels/{name}/*.jsonl"))
            for r in read_jsonl(path)
        ]

    rows = [r for r in bought("uniform-seed0") if r["rank"] == 0] + bought(
        "process_active-6-seed0-round*"
    )
    assert len({(row["problem"], *row["steps"]) for row in rows}) == len(rows) > 5 * 24
    first, second = (
        read_jsonl(smoke / f"stages/scores/{name}/00000.jsonl")
        for name in ("process-1-seed0", "process_active-6-seed0-round2")
    )
    assert first != second
    teacher = ("label", "--relabel", "--by", "teacher", "--model", smoke / "models/teacher")
    relabelled = get_output(
        *teacher, smoke / "stages/labels/uniform-seed0/00000.jsonl"
    ).splitlines()
    assert [json.loads(line) for line in relabelled] == bought("uniform-seed0")[: len(relabelled)]


def test_a_killed_run_resumes_to_the_same_points(smoke, tmp_path):
    directory = tmp_path / "run"
    for moment in (
        "models/base/tensorboard",
        "stages/test_pool/00001.jsonl",
        "models/process-2-seed1",
    ):
        running = start_process(*SMOKE, directory)
        wait_for_path(directory / moment, running)
        assert "in use" in assert_usage_error(*SMOKE, directory)
        running.kill()
        wait_for_exit(running, status=-signal.SIGKILL)
    kept = snapshot_files(directory / "stages/test_pool") | snapshot_files(
        directory / "models/generator"
    )
    wait_for_exit(start_process(*SMOKE, directory))
    assert (directory / "points.csv").read_text() == (smoke / "points.csv").read_text()
    assert kept.items() <= snapshot_files(directory).items()


def test_the_launchers_files_do_not_occupy_a_folder(tmp_path):
    (tmp_path / "launch").mkdir()
    run = Run(epath.Path(tmp_path), sharding.make_mesh())
    open_run_directory(run, settings.load_config("figure4").to_dict(), lambda _: None)
    assert (tmp_path / "config.json").exists()


def test_inputs_that_are_replaced_are_not_fetched():
    given = {"teacher": "mine", "train_pool": "a", "test_pool": "b", "base": "c"}
    assert settings.list_input_paths(settings.load_config("figure4_math", given)) == given
    assert settings.load_config("generator", {"generator": "other"}).model != "other"
    assert settings.load_config("figure4", {"dtype": "bfloat16"}).orm.dtype == "bfloat16"


def test_a_pool_of_another_size_is_refused(smoke, tmp_path):
    flags = own_inputs(smoke, teacher=smoke / "models/teacher", pool_size=50)
    pool = f"--config.train_pool={smoke}/stages/train_pool/00000.jsonl"
    assert "pass --config.pool_size=40" in assert_usage_error(*SMOKE, tmp_path, *flags, pool)


def test_another_config_is_refused_and_changes_nothing(smoke):
    before = snapshot_files(smoke)
    assert "world.seed was 0, not 1" in assert_usage_error(*SMOKE, smoke, "--config.world.seed=1")
    assert snapshot_files(smoke) == before


@pytest.mark.parametrize(
    "flag, advice",
    [
        ("--config.wrld.seed=1", "did you mean world.seed?"),
        ("--config.seed=one", "needs a int"),
        ("--config.sizes=1,40", "lower sizes or raise pool_size"),
        ("--config.series=process,orm", "choose from process_active"),
        ("--config.incorrect_fraction=80", "config.incorrect_fraction: Expected `float` <= 1"),
        ("--config.prm.neutral_label=0", "choose from positive, negative"),
        ("--config.best_of=41", "test_pool_size"),
        ("--config.prm.microbatch_rows=3", "config.prm: microbatch_rows is 3, not divisible"),
        ("--config.mesh.tensor=3", "multiply to 8"),
        ("--config.sampling.temperature=-1", "temperature >= 0"),
    ],
)
def test_impossible_settings_fail_before_any_work(tmp_path, flag, advice):
    assert advice in assert_usage_error(*SMOKE, tmp_path / "run", flag)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", settings.list_config_names())
def test_every_config_is_valid_or_names_the_input_it_needs(name):
    config = parse_config(settings.load_config(name).to_dict())
    if name in ("math_text", "orm", "figure4_pool"):
        with pytest.raises(UserError, match="is not set"):
            runner.check_config(config, 64)
    else:
        runner.check_config(config, 64)
        with pytest.raises(UserError, match="not divisible"):
            key = "train" if config.experiment == "train" else "prm"
            changed = settings.load_config(name, {f"{key}.microbatch_rows": "3"})
            runner.check_config(parse_config(changed.to_dict()), 64)


@pytest.mark.parametrize(
    "line, expected",
    [
        ("config.round = 2", "unknown config key round; did you mean rounds?"),
        ("config.prm.epoch = 2", "unknown config key prm.epoch; did you mean prm.epochs?"),
        ("config.world.habits.sliprate = 0.1", "did you mean world.habits.slip_rate?"),
    ],
)
def test_a_mistyped_key_in_a_config_file_is_refused(tmp_path, line, expected):
    path = tmp_path / "mine.py"
    body = ["config = figure4.get_config()", line, "return config"]
    path.write_text("\n    ".join(["from prm.configs import figure4\ndef get_config():", *body]))
    message = assert_usage_error("run", "--config", path, "--workdir", tmp_path / "run")
    assert message.endswith(expected) and str(path) in message and not (tmp_path / "run").exists()


def test_two_hosts_equal_one_and_survive_a_kill_and_a_signal(smoke, tmp_path):
    directory, environment = tmp_path / "run", os.environ | {"JAX_NUM_CPU_DEVICES": "2"}

    def start():
        return two_hosts(
            *SMOKE, directory, "--config.seeds=1", "--config.sizes=1,5", env=environment
        )

    hosts = start()
    wait_for_path(directory / "models/base/tensorboard", hosts[0])
    hosts[1].send_signal(signal.SIGTERM)
    first, second = (wait_for_exit(host, status=75).splitlines()[-1] for host in hosts)
    assert first == second and "saved step" in first
    hosts = start()
    wait_for_path(directory / "stages/train_pool/00000.jsonl", hosts[0])
    hosts[1].kill()
    wait_for_exit(hosts[1], status=-signal.SIGKILL), wait_for_exit(hosts[0], status=75)
    assert "4 devices" in [wait_for_exit(host, timeout=600) for host in start()][1]

    losses = [
        read_logged_metric(run / "models/teacher_base", "train/loss") for run in (directory, smoke)
    ]
    assert losses[0][50] == pytest.approx(losses[1][50], rel=1e-3)
    assert len((directory / "points.csv").read_text().splitlines()) == 9
    # The same generator and scorer, in one process, give the same samples and scores.
    pool = [
        row
        for path in sorted(directory.glob("stages/test_pool/*.jsonl"))
        for row in read_jsonl(path)
    ]
    sampling = ("-n", 40, "--min-p", 0.02, "--max-tokens", 12, "-o", tmp_path / "pool")
    get_output(
        "sample", directory / "models/generator", directory / "problems/test.jsonl", *sampling
    )
    assert [row["steps"] for row in read_jsonl(tmp_path / "pool")] == [row["steps"] for row in pool]
    get_output(
        "score", directory / "models/process-5-seed0", tmp_path / "pool", "-o", tmp_path / "pool"
    )
    accuracy = get_report("eval", tmp_path / "pool", "--n", 20)["accuracy"]["prm"][0]
    assert f"process,5,0,{accuracy:.6f}" in (directory / "points.csv").read_text()


def two_hosts(*arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ("--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", 2)
    return [
        start_process(*arguments, *cluster, "--host-index", index, **options) for index in (0, 1)
    ]


def test_a_stalled_host_fails_the_other_within_the_deadline(tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "data", make_solutions(16))
    hosts = two_hosts(
        "train",
        "prm",
        data,
        "--model",
        tiny_model,
        "-o",
        tmp_path / "m",
        "--config.epochs=100000",
        "--deadline",
        25,
    )
    try:
        wait_for_path(tmp_path / "m/tensorboard", hosts[0])
        hosts[1].send_signal(signal.SIGSTOP)
        wait_for_exit(hosts[0], status=None, timeout=120)
        assert hosts[0].returncode in (75, -signal.SIGABRT)
    finally:
        hosts[1].kill()
        hosts[1].communicate()


def test_two_hosts_share_fewer_problems_than_hosts(tiny_model, tmp_path):
    problems = write_jsonl(tmp_path / "problems", [{"problem": "Only one", "answer": "1"}])
    keys = {
        "model": tiny_model,
        "generator": tiny_model,
        "data": problems,
        "samples": 5,
        "train.batch_size": 2,
        "sampling.max_tokens": 3000,
        "grader": "builtins:bool",
    }
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    for host in two_hosts("run", "--config", "orm", "--workdir", tmp_path / "run", *flags):
        wait_for_exit(host)
    assert [r["sample_index"] for r in read_jsonl(tmp_path / "run/stages/samples/00000.jsonl")] == [
        0,
        1,
        2,
        3,
        4,
    ]
    write_jsonl(problems, [{"problem": "Another", "answer": "1"}])
    assert "contents of data[0] have changed" in assert_usage_error(
        "run", "--config", "orm", "--workdir", tmp_path / "run", *flags
    )


def own_inputs(smoke, **more):
    keys = {
        "prepare": "",
        "base": smoke / "models/base",
        "generator": smoke / "models/generator",
        "train_problems": smoke / "problems/train.jsonl",
        **more,
    }
    return [f"--config.{key}={value}" for key, value in keys.items()]


def test_selection_runs_from_a_pool_made_elsewhere(smoke, tmp_path):
    rows = [row for path in smoke.glob("stages/train_pool/*.jsonl") for row in read_jsonl(path)]
    pool = write_jsonl(tmp_path / "pool", np.random.default_rng(0).permutation(rows))
    flags = own_inputs(
        smoke,
        teacher=smoke / "models/teacher",
        train_pool=pool,
        calibration=write_jsonl(tmp_path / "rated", arithmetic.check_steps(rows)),
        test_problems=smoke / "problems/test.jsonl",
    )
    wait_for_exit(
        start_process("run", "--config", "selection:smoke", "--workdir", tmp_path / "run", *flags)
    )
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert {"process", "process_active", results["recommended"]} <= results["series"].keys()
    assert results["to_reach"]["solutions"]["needed"]["process"]["value"] <= 2
    assert results["series"]["process_active"][0]["labelled"]["solutions"] == 2


def test_collect_spends_its_budget_on_wrong_answers_and_sets_test_problems_aside(smoke, tmp_path):
    flags = own_inputs(smoke, test_share=0.25, generations=3)
    wait_for_exit(
        start_process("run", "--config", "collect:smoke", "--workdir", tmp_path / "run", *flags)
    )
    generations = json.loads((tmp_path / "run/results.json").read_text())["generations"]
    assert [g["solutions"] for g in generations] == [13, 26, 40] and generations[2][
        "wrong_answer_share"
    ] == 1
    labels, tested = (
        read_jsonl(tmp_path / "run/labels.jsonl"),
        read_jsonl(tmp_path / "run/stages/test_pool/00000.jsonl"),
    )
    assert len({(row["problem"], *row["steps"]) for row in labels}) == 40
    assert labels == list(arithmetic.check_steps(labels))
    assert not {row["problem"] for row in labels} & {row["problem"] for row in tested}
    leaking = own_inputs(smoke, test_problems=smoke / "problems/train.jsonl")
    assert "24 test problems are among" in assert_usage_error(
        "run", "--config", "collect:smoke", "--workdir", tmp_path / "leak", *leaking
    )


@pytest.mark.parametrize("search", rollouts.SEARCHES)
def test_both_searches_find_every_first_error_given_perfect_rollouts(search):
    def estimate_success(queries):
        return [float(s["error"] is None or count <= s["error"]) for s, count in queries]

    cases = [
        {"steps": "s" * n, "error": e, "is_correct": e is None}
        for n in range(1, 9)
        for e in [None, *range(n)]
    ]
    ratings = map(rollouts.convert_to_ratings, rollouts.SEARCHES[search](estimate_success, cases))
    assert list(ratings) == [make_ratings(case["error"], len(case["steps"])) for case in cases]


def test_rollout_labels_agree_with_the_checker_better_than_chance(smoke):
    pool = smoke / "stages/train_pool/00000.jsonl"
    _, out, _ = run_command(
        "label", pool, "--by", "rollouts", "--model", smoke / "models/generator", "--max-tokens", 16
    )
    rows = [json.loads(line) for line in out.splitlines()]
    pairs = zip(rows, arithmetic.check_steps(rows), strict=True)
    matches = [row["ratings"] == exact["ratings"] for row, exact in pairs if not row["is_correct"]]
    chance = np.mean([1 / len(row["steps"]) for row in rows if row["steps"]])
    assert np.mean(matches) > chance + 0.1 and sum(row["rollout_tokens"] for row in rows) > 0
