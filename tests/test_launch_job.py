"""Slices, the checks before a launch, the code that travels, and the JobSet."""

import io
import math
import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
import yaml

from prm.errors import UserError
from prm.launch import bundle
from prm.launch.job import Job, check_workdir, prepare_job
from prm.launch.jobset import render_jobset, write_jobset
from prm.launch.launcher import launch
from prm.launch.slices import parse_slice

WORKDIR = "gs://bucket/run"


@pytest.mark.parametrize(
    ("name", "chips", "hosts", "devices"),
    [
        ("v4-8", 4, 1, 4),
        ("v5e-16", 16, 4, 16),
        ("v5litepod-256", 256, 64, 256),
        ("v5p-128", 64, 16, 64),
        ("v5p-768", 384, 96, 384),
        ("v6e-8", 8, 1, 8),
        ("TPU7x-32", 16, 4, 32),
    ],
)
def test_slices(name, chips, hosts, devices):
    found = parse_slice(name)
    assert (found.chips, found.hosts, found.devices) == (chips, hosts, devices)
    assert math.prod(map(int, found.topology.split("x"))) == chips


@pytest.mark.parametrize("name", ["v3-8", "v4-0", "v4-9", "v5p-96", "v6e-512", "v5e-3", "v4-8\n"])
def test_impossible_slices(name):
    with pytest.raises(UserError):
        parse_slice(name)


@pytest.mark.parametrize("workdir", ["runs/a", "gs://", "s3://bucket/a", "gs://bucket/a*"])
def test_a_workdir_is_a_plain_folder_in_a_bucket(workdir):
    with pytest.raises(UserError, match="gs://BUCKET/FOLDER"):
        check_workdir(workdir)


def test_the_command_of_a_pod_config():
    job = prepare_job("prm800k_7b", "v5p-128", WORKDIR + "/", {"train.seed": "3"})
    expected = f"prm run --config prm800k_7b --workdir {WORKDIR} --distributed"
    assert job.command == [*expected.split(), "--config.train.seed=3"]


def test_a_job_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match=r"does not fit on v5litepod-4: .* GiB per chip, of 16"):
        prepare_job("prm800k_7b", "v5e-4", WORKDIR)


def test_a_local_input_is_refused_by_its_key(tmp_path):
    with pytest.raises(UserError, match=r"model is the local path .* copy it to the bucket"):
        prepare_job("prm800k_7b", "v5p-128", WORKDIR, {"model": str(tmp_path)})


def test_a_function_outside_the_package_is_refused(tmp_path, monkeypatch):
    (tmp_path / "mine.py").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="checker is mine:check, which workers lack"):
        prepare_job("figure4:smoke", "v5p-8", WORKDIR, {"checker": "mine:check"})


def test_a_config_file_travels_with_the_code(tmp_path):
    path = tmp_path / "my config.py"
    path.write_text(
        "from prm.configs import prm800k_7b\n"
        "def get_config(variant):\n"
        "    return prm800k_7b.get_config()\n"
    )
    job = prepare_job(f"{path}:mine", "v5p-128", WORKDIR)
    assert job.command[3] == "config/my config.py:mine"
    assert bundle.collect_bundle_files(job.config_file)["config/my config.py"] == path.read_bytes()


def test_tpu7x_is_sent_to_gke():
    with pytest.raises(UserError, match="--jobset"):
        launch(Job(parse_slice("tpu7x-32"), WORKDIR, [], None), "us-central1-c", "project")


def test_the_bundle_is_the_package_on_disk():
    with tarfile.open(
        fileobj=io.BytesIO(bundle.make_archive(bundle.collect_bundle_files()))
    ) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}
    assert files["prm/launch/bundle.py"] == Path(bundle.__file__).read_bytes()
    assert "prm/configs/__init__.py" in files
    assert not any("__pycache__" in name for name in files)
    extras = tomllib.loads(files["pyproject.toml"].decode())["project"]["optional-dependencies"]
    assert "jax[tpu]" in extras["tpu"] and extras["tfds"]


def test_an_installed_wheel_is_bundled_from_its_metadata(tmp_path, monkeypatch):
    (tmp_path / "prm").mkdir()
    (tmp_path / "prm/edited.py").write_text("x = 1")
    needs = ["PyYAML>=6", 'jax[tpu]; extra == "tpu"', 'a; os_name == "posix" and extra == "tpu"']
    monkeypatch.setattr(bundle, "PACKAGE", tmp_path / "prm")
    monkeypatch.setattr(bundle.metadata, "requires", lambda _: needs)
    files = bundle.collect_bundle_files()
    project = tomllib.loads(files["pyproject.toml"].decode())["project"]
    assert project["dependencies"] == ["PyYAML>=6"]
    assert project["optional-dependencies"] == {"tpu": ["jax[tpu]", 'a; os_name == "posix"']}
    assert files["constraints.txt"].decode() == f"PyYAML=={yaml.__version__}\n"
    assert files["prm/edited.py"] == b"x = 1"


@pytest.mark.parametrize(("tpu", "hosts", "chips"), [("tpu7x-128", 16, 4), ("v6e-8", 1, 8)])
def test_a_jobset_has_one_pod_per_host(tpu, hosts, chips):
    job = Job(parse_slice(tpu), WORKDIR, ["prm", "--config.note=$(HF_TOKEN): no\n"], None)
    spec = yaml.safe_load(render_jobset(job, "mine", spot=True, hf_secret="hf", retries=3))["spec"]
    workers = spec["replicatedJobs"][0]["template"]["spec"]
    pod = workers["template"]["spec"]
    (container,) = pod["containers"]
    assert workers["parallelism"] == workers["completions"] == hosts
    assert container["resources"]["limits"] == {"google.com/tpu": chips}
    assert container["command"] == ["prm", "--config.note=$$(HF_TOKEN): no\n"]
    assert container["env"][1]["valueFrom"]["secretKeyRef"]["name"] == "hf"
    assert pod["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert ("cloud.google.com/placement-policy-name" in pod["nodeSelector"]) == (hosts > 1)
    assert spec["failurePolicy"]["maxRestarts"] == 3
    retried = workers["podFailurePolicy"]["rules"][-1]["onExitCodes"]["values"]
    assert 75 in retried and 1 not in retried


def test_the_image_folder_is_complete_and_replaces_only_its_own(tmp_path):
    config = tmp_path / "mine.py"
    config.write_text("# mine")
    job = Job(parse_slice("v6e-16"), WORKDIR, ["prm"], config)
    write_jobset(job, render_jobset(job), tmp_path)
    image = tmp_path / "image"
    (image / "stale.py").touch()
    write_jobset(job, render_jobset(job), tmp_path)
    assert not (image / "stale.py").exists()
    assert (image / "config/mine.py").read_text() == "# mine"
    assert "prm/launch/setup.sh" in (image / "Dockerfile").read_text()
    assert (image / "prm/launch/setup.sh").is_file()
    version = (Path(__file__).parents[1] / ".python-version").read_text()
    assert (image / ".python-version").read_text() == version
    assert f"ARG PYTHON_VERSION={version}" in (image / "Dockerfile").read_text()
    (tmp_path / "jobset.yaml").write_text("kind: Other")
    with pytest.raises(UserError, match="of its own"):
        write_jobset(job, render_jobset(job), tmp_path)


@pytest.mark.skipif(not os.environ.get("PRM_TEST_SETUP"), reason="downloads; set PRM_TEST_SETUP=1")
def test_the_set_up_script_installs_a_working_prm(tmp_path):
    job = Job(parse_slice("v4-8"), WORKDIR, [], None)
    write_jobset(job, render_jobset(job), tmp_path)
    image = tmp_path / "image"

    def run(*command, **options):
        return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options)

    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PRM_EXTRAS": "gcs,tfds", "PATH": path, "UV_PYTHON_DOWNLOADS": "never"}
    run("bash", "prm/launch/setup.sh", cwd=image, env=env)
    code = "import jax, prm.launch as p; print(p.__file__, jax.jit(sum)([1, 2]))"
    assert run(image / ".venv/bin/python", "-Ic", code).stdout.split() == [
        str(image / "prm/launch/__init__.py"),
        "3",
    ]
    assert "launch" in run(image / ".venv/bin/prm", "--help").stdout
