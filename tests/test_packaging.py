"""The package, installed for real outside the checkout: from a wheel, a git URL, and editable."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
POLICIES = ["attention", "full", "none", "selective", "sqrt"]

USER_APP = """
import json, sys
import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

@hydra.main(config_path="conf", config_name="mine", version_base="1.3")
def main(cfg):
    loader = GlobalHydra.instance().config_loader()
    seen = {
        "config": OmegaConf.to_container(cfg),
        "groups": loader.list_groups(""),
        "root": loader.get_group_options(""),
        "policies": loader.get_group_options("recompute"),
        "heavy": [name for name in ("torch", "lightning") if name in sys.modules],
    }
    if cfg.build:
        seen["built"] = type(hydra.utils.instantiate(cfg.recompute)).__name__
    print(json.dumps(seen))

main()
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_source(target):
    """Build from a copy, so that no build folder lands in the checkout or goes stale there."""
    target.mkdir()
    for name in ("recomp_plugin", "hydra_plugins", "conf"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "train.py"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, target)
    return target


def install(folder, *what):
    """Install into a new environment that borrows this one's libraries; return its scripts."""
    venv.create(folder, symlinks=os.name != "nt")
    scripts = folder / ("Scripts" if os.name == "nt" else "bin")
    libraries = next(folder.rglob("site-packages"))
    # All but this package, which may be installed here too.
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if "recomp_plugin" not in item.name and item.name != "hydra_plugins":
            (borrowed / item.name).symlink_to(item)
    (libraries / "zz_borrowed.pth").write_text(str(borrowed))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(scripts / "python", "-m", "pip", "install", *offline, *what, cwd=folder)
    return scripts


def user_app(scripts, folder, *overrides):
    (folder / "conf").mkdir(exist_ok=True)
    (folder / "conf" / "mine.yaml").write_text("build: false\n")
    (folder / "app.py").write_text(USER_APP)
    return json.loads(run(scripts / "python", "app.py", *overrides, cwd=folder).splitlines()[-1])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("wheel") / "source")
    # With no flag, build makes the wheel from the source archive, which tests both.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("environment"), wheel)


def test_wheel_holds_every_source_file_and_nothing_else(wheel):
    expected = {"recomp_plugin/py.typed": ROOT / "recomp_plugin/py.typed"}
    sources = ROOT.glob("recomp_plugin/*/csrc/*")
    for file in (*sources, *ROOT.glob("recomp_plugin/**/*.py"), *ROOT.glob("hydra_plugins/*.py")):
        expected[file.relative_to(ROOT).as_posix()] = file
    for file in (ROOT / "train.py", *ROOT.glob("conf/**/*.yaml")):
        expected[f"recomp_plugin/app/{file.relative_to(ROOT).as_posix()}"] = file
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert names == set(expected), "is every package listed in pyproject.toml?"
        assert all(archive.read(name) == file.read_bytes() for name, file in expected.items())
    assert wheel.name.endswith("-py3-none-any.whl")
    # An __init__.py would hide every other Hydra plugin on the user's machine.
    assert "hydra_plugins/__init__.py" not in names


def test_the_yaml_has_one_copy():
    assert not list(ROOT.glob("recomp_plugin/**/*.yaml"))
    assert not list(ROOT.glob("hydra_plugins/**/*.yaml"))


@pytest.mark.slow
def test_recomp_train_trains_outside_the_checkout(scripts, tmp_path):
    small = ("model.layers=2", "model.hidden=16", "model.seq_len=64", "trainer.max_steps=3")
    output = run(scripts / "recomp-train", "recompute=selective", *small, cwd=tmp_path)
    assert "Memory saved" in output
    assert re.search(r"^Engine +native$", output, re.MULTILINE)
    (metrics,) = tmp_path.glob("outputs/*/*/metrics.csv")
    rows = list(csv.DictReader(metrics.read_text().splitlines()))
    assert len(rows) == 3
    assert float(rows[-1]["recompute/freed_mib"]) > 0


@pytest.mark.slow
def test_recomp_run_attaches_outside_the_checkout(scripts, tmp_path):
    script = (
        "import sys, torch; sys.stderr = sys.stdout;"
        "layers = [torch.nn.TransformerEncoderLayer(16, 2, 32) for _ in range(2)];"
        "torch.nn.Sequential(*layers)(torch.ones(8, 2, 16)).sum().backward()"
    )
    command = "--memory-budget", "auto", "--", scripts / "python", "-c", script
    output = run(scripts / "recomp", "run", *command, cwd=tmp_path)
    assert "attached to Sequential" in output and "Peak now" in output


def test_a_users_app_sees_the_recompute_group_alone_and_stays_light(scripts, tmp_path):
    seen = user_app(scripts, tmp_path, "+recompute=selective", "recompute.memory_budget=2GiB")
    assert seen["config"]["recompute"]["policy"] == "selective"
    assert seen["config"]["recompute"]["memory_budget"] == "2GiB"
    assert sorted(seen["groups"]) == ["hydra", "recompute"]
    assert not {"config", "recompute_base"} & set(seen["root"])
    assert seen["policies"] == POLICIES
    assert seen["heavy"] == []


def test_a_users_app_instantiates_the_callback(scripts, tmp_path):
    seen = user_app(scripts, tmp_path, "+recompute=full", "build=true")
    assert seen["built"] == "SelectiveRecompute"


def test_a_users_own_recompute_file_wins(scripts, tmp_path):
    (tmp_path / "conf" / "recompute").mkdir(parents=True)
    (tmp_path / "conf" / "recompute" / "full.yaml").write_text("mine: true\n")
    seen = user_app(scripts, tmp_path, "+recompute=full")
    assert seen["config"]["recompute"] == {"mine": True}


def test_a_users_own_file_extends_one_policy_and_changes_no_other(scripts, tmp_path):
    (tmp_path / "conf" / "recompute").mkdir(parents=True)
    (tmp_path / "conf" / "recompute" / "selective.yaml").write_text("defaults: [full]\nmax_rho: 7")
    seen = user_app(scripts, tmp_path, "+recompute=selective", "+recompute@other=sqrt")["config"]
    assert (seen["recompute"]["policy"], seen["recompute"]["max_rho"]) == ("full", 7)
    assert seen["other"] == seen["recompute"] | {"policy": "sqrt", "max_rho": 50}


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_install_from_a_git_url(tmp_path):
    source = copy_source(tmp_path / "source")
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=source)
    scripts = install(tmp_path / "environment", f"git+{source.as_uri()}")
    source.rename(tmp_path / "gone")
    assert user_app(scripts, tmp_path, "+recompute=sqrt")["policies"] == POLICIES
    assert shutil.which("recomp-train", path=scripts)


def test_an_editable_install_follows_the_checkout(tmp_path):
    source = copy_source(tmp_path / "source")
    scripts = install(tmp_path / "environment", "-e", source)
    config = source / "conf" / "recompute_base.yaml"
    config.write_text(config.read_text().replace("max_rho: 50", "max_rho: 7"))
    (source / "train.py").write_text("print('edited', __name__)\n")
    seen = user_app(scripts, tmp_path, "+recompute=selective")
    assert seen["config"]["recompute"]["max_rho"] == 7
    assert run(scripts / "recomp-train", cwd=tmp_path).split() == ["edited", "__main__"]
