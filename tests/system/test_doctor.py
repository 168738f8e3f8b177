"""`doctor --try`, and what `doctor` refuses on machines that are only described."""

import sys

import pytest
import transformers

from flows.checks import cuda, doctor
from flows.recipes.configuring import load_config
from infra.machine.devices import Machine
from infra.run import Run
from mcts_core.errors import UserError


def program(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\necho '{text}'\n")
    file.chmod(0o755)
    return str(file)


@pytest.mark.parametrize(
    ("torch", "toolkit", "said"),
    [
        ("cuda 13.0 False", "13.0", r"built for CUDA 13.0, which the driver \(535.1\) does not offer; update .* 580"),
        ("cuda 13.0 True", "12.4", "is of CUDA 12.4; install the CUDA 13 Toolkit"),
        ("cuda 13.0 True", None, "is missing; install the CUDA 13 Toolkit"),
        ("", "13.0", "cannot import torch; install"),
    ],
)
def test_a_driver_or_a_toolkit_that_is_too_old(tmp_path, monkeypatch, torch, toolkit, said):
    monkeypatch.setattr(cuda, "driver_version", lambda: "535.1")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if toolkit:
        program(tmp_path / "bin/nvcc", f"Cuda compilation tools, release {toolkit}, V{toolkit}.88")
    with pytest.raises(UserError, match=said):
        cuda.check_sglangs_cuda([program(tmp_path / "python", torch)])
    program(tmp_path / "bin/nvcc", "Cuda compilation tools, release 13.1, V13.1.8")
    assert "Toolkit 13.1" in cuda.check_sglangs_cuda([program(tmp_path / "python", "cuda 13.0 True")])


def test_a_real_torch_for_cpus_beside_a_gpu(tmp_path, monkeypatch, cli):
    import torch

    if torch.version.cuda:
        pytest.skip("this torch is built for CUDA")
    program(tmp_path / "nvidia-smi", "580")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SGLANG_PYTHON", sys.executable)
    failed = [
        line for line in cli("doctor", "smoke", "tracking.enabled=false", code=2).out.splitlines() if "FAIL" in line
    ]
    assert [line.split()[1] for line in failed] == ["devices", "engine"]
    assert all("built for CPUs alone" in line and "nstall" in line for line in failed)


def test_too_little_main_memory(tmp_path, monkeypatch):
    transformers.LlamaConfig().save_pretrained(tmp_path / "model")  # 7B
    (tmp_path / "model/model.safetensors").touch()
    monkeypatch.setattr(Machine, "here", lambda: doctor.planned_machine("80GB", 8))
    monkeypatch.setattr(doctor, "main_memory_bytes", lambda: 100 << 30)

    def check(*settings):
        config = load_config(None, [f"model={tmp_path}/model", "train.lora.rank=8", *settings])
        with Run(str(tmp_path / "run"), config) as run:
            return doctor.Doctor(run).ram()

    with pytest.raises(
        UserError, match=r"main memory, the run needs about 1[12]\d.*copies of the model.*trainer.ranks"
    ):
        check()
    assert "there are 100 GB" in check("trainer.ranks=4") and "there are 100 GB" in check("trainer.zero=3")


@pytest.mark.slow
def test_a_trial_runs_two_rounds_and_leaves_nothing_or_one_file_with_no_secret(smoke, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    words = ["doctor", "--try", "smoke", f"model={smoke.model(0)}", "warm_start.problems=0", "train.lora.rank=4"]
    found = {" ".join(line.split()[1:3]): line for line in cli(*words).out.splitlines()}
    assert all(line.startswith("ok") for line in found.values()) and not list(tmp_path.iterdir())
    assert all("tokens a second" in found[name] and "an estimate of" in found[name] for name in ("search 2", "train 2"))

    program(tmp_path / "bin/server", "no kernel for planted-s3-secret-4711")
    assert "FAIL  trial" in cli(*words, f"engine.command=[{tmp_path}/bin/server]", code=2).out
    [report] = tmp_path.glob("mcts-dpo-doctor-*.txt")
    assert all(part in report.read_text() for part in ("no kernel for ***", "Traceback", "ok    prepare 0", "torch 2"))
    assert "planted" not in report.read_text()
