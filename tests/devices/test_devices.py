"""Choosing a device. Every GPU here is simulated."""

import logging
import os
from types import SimpleNamespace as Fake

import pytest

from support import command, report
from tensorgen import ConfigError, Device, DeviceError, get_device
from tensorgen.devices import probes
from tensorgen.devices.probes import Driver, FrameworkGpuInfo
from tensorgen.testing import simulated_gpus


@pytest.fixture(autouse=True)
def nothing_hidden(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tensorgen")
    for name in "CUDA", "HIP", "ROCR":
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "metal"])
@pytest.mark.parametrize("framework", probes.FRAMEWORKS)
def test_a_simulated_gpu_is_a_device_value(framework, platform, caplog):
    with simulated_gpus(2, platform):
        assert get_device(framework) == get_device(framework, "gpu") == Device("gpu", 0, framework, platform)
        assert {get_device(framework, name).index for name in ("gpu:1", "cuda:1", "/GPU:1", Device("gpu", 1))} == {1}
        assert get_device(framework, "cpu") == Device("cpu", 0, framework)
        with pytest.raises(DeviceError, match=r"no gpu:2: .* has 2 GPUs"):
            get_device(framework, "gpu:2")
    assert [(each.levelname, each.message[:12]) for each in caplog.records] == [("INFO", "Using gpu:0.")]


def test_each_framework_answers_for_itself():
    with simulated_gpus(tensorflow=0, jax=None):
        assert [get_device(name).kind for name in ("tensorflow", "torch", "jax")] == ["cpu", "gpu", "cpu"]
        with pytest.raises(ConfigError, match="another framework's"):
            get_device("jax", get_device("torch"))


@pytest.mark.parametrize(
    ("machine", "environment", "cause", "warns"),
    [
        ({"cards": 0, "torch": None}, {}, "CPU-only build. No driver", False),
        ({"cards": 0}, {}, "built for CUDA, but there is no driver", False),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES='' hides", False),
        ({"torch": None}, {"CUDA_VISIBLE_DEVICES": "-1"}, "hides them all. It is a CPU-only build as well", False),
        ({}, {"CUDA_VISIBLE_DEVICES": "3"}, "CUDA_VISIBLE_DEVICES='3' hides", False),
        ({"platform": "rocm"}, {"HIP_VISIBLE_DEVICES": "-1"}, "HIP_VISIBLE_DEVICES='-1' hides", False),
        ({"torch": 0}, {"CUDA_VISIBLE_DEVICES": "0"}, "driver sees 1 GPU, but PyTorch", True),
        ({"torch": None}, {}, "CPU-only build. The CUDA driver sees 1 GPU", True),
    ],
)
def test_why_there_is_no_gpu(machine, environment, cause, warns, monkeypatch, caplog, capfd):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with simulated_gpus(**machine):
        with pytest.raises(DeviceError, match=cause):
            get_device("torch", "gpu")
        assert get_device("torch").kind == "cpu"
        assert cause in command(capfd, "devices")[0]
    assert [(each.levelname == "WARNING", cause in each.message) for each in caplog.records] == [(warns, True)]


def test_the_programs_own_gpu_is_the_default_and_the_cpu_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(probes, "ask_framework", lambda _: FrameworkGpuInfo("1", "cuda", ("a", "b"), current=1))
    assert [get_device("torch", name).index for name in ("auto", "gpu", "cuda", "gpu:0")] == [1, 1, 1, 0]
    for name in "mps", "rocm":
        with pytest.raises(DeviceError, match="through CUDA"):
            get_device("torch", name)
    monkeypatch.setattr(probes, "ask_framework", broken)
    assert get_device("torch", "cpu") == Device("cpu", 0, "torch")
    with pytest.raises(ConfigError, match="framework must be"):
        Device("gpu", 0, "pytorch")


def test_a_framework_whose_back_end_does_not_start_says_why(monkeypatch):
    monkeypatch.setattr(probes, "ask_framework", lambda _: probes._ask_jax(fake_jax(None)))
    for name in "auto", "cpu", "gpu":
        with pytest.raises(DeviceError, match="too old"):
            get_device("jax", name)


def test_a_simulated_tpu_is_chosen_and_named(monkeypatch, caplog, capfd):
    info = probes._ask_jax(fake_jax("tpu"))
    monkeypatch.setattr(probes, "ask_framework", lambda _: info)
    monkeypatch.setattr(probes, "ask_in_subprocess", lambda _: info)
    assert {get_device("jax", name) for name in ("auto", "tpu", "TPU:0", Device("tpu"))} == {Device("tpu", 0, "jax")}
    assert caplog.messages == ["Using tpu:0. JAX 1 has no GPU, but 1 TPU: card."]
    for name, cause in ("gpu", "no GPU, but 1 TPU"), ("tpu:1", "no tpu:1: JAX has 1 TPU"):
        with pytest.raises(DeviceError, match=cause):
            get_device("jax", name)
    assert report(capfd, "devices")["frameworks"]["jax"]["device"] == "tpu"


def test_the_simulated_accelerator_of_another_plugin_counts_as_a_gpu(monkeypatch):
    monkeypatch.setattr(probes, "ask_framework", lambda _: probes._ask_jax(fake_jax("neuron")))
    assert get_device("jax") == Device("gpu", 0, "jax", "neuron")


def test_what_a_framework_calls_a_device():
    names = [Device("gpu", 1, *each).native for each in (("tensorflow", "cuda"), ("torch", "rocm"), ("torch", "metal"))]
    assert names == ["/GPU:1", "cuda:1", "mps"]


@pytest.mark.parametrize("arguments", [("keras",), ("torch", "tpu"), ("torch", 0), ("torch", None)])
def test_wrong_arguments(arguments):
    with pytest.raises(ConfigError):
        get_device(*arguments)


def fake_torch(cuda=None, hip=None, mps=False, count=0, name=lambda index: f"card {index}"):
    gpus = Fake(
        is_available=lambda: count > 0,
        device_count=lambda: count,
        get_device_name=name,
        current_device=lambda: count - 1,
    )
    backends = Fake(mps=Fake(is_built=lambda: mps, is_available=lambda: count > 0))
    return Fake(__version__="1", version=Fake(cuda=cuda, hip=hip), cuda=gpus, backends=backends)


def fake_tensorflow(cuda=False, rocm=False, present=0, visible=0):
    config = Fake(
        list_physical_devices=lambda kind: [kind] * present,
        get_visible_devices=lambda kind: [kind] * (visible if kind == "GPU" else 1),
        get_logical_device_configuration=lambda device: None,
        experimental=Fake(get_device_details=lambda device: {"device_name": "card"}),
    )
    return Fake(
        __version__="1", config=config, test=Fake(is_built_with_cuda=lambda: cuda, is_built_with_rocm=lambda: rocm)
    )


def fake_jax(platform="cpu", platforms=None):
    def local_devices(backend=None):
        return [Fake(platform=backend or platform, device_kind="card")] if platform else broken(0)

    return Fake(__version__="1", config=Fake(jax_platforms=platforms), local_devices=local_devices)


def broken(_):
    raise RuntimeError("too old")


@pytest.mark.parametrize(
    ("framework", "fake", "sight"),
    [
        ("torch", fake_torch(), FrameworkGpuInfo("1", None)),
        ("torch", fake_torch(cuda="12", count=2), FrameworkGpuInfo("1", "cuda", ("card 0", "card 1"), current=1)),
        ("torch", fake_torch(hip="6", count=1), FrameworkGpuInfo("1", "rocm", ("card 0",))),
        ("torch", fake_torch(mps=True, count=1), FrameworkGpuInfo("1", "metal", ("Apple GPU",))),
        ("torch", fake_torch(cuda="12", count=1, name=broken), FrameworkGpuInfo("1", "cuda", error="too old")),
        ("tensorflow", fake_tensorflow(rocm=True, present=1, visible=1), FrameworkGpuInfo("1", "rocm", ("card",))),
        ("tensorflow", fake_tensorflow(present=1, visible=1), FrameworkGpuInfo("1", "metal", ("card",))),
        (
            "tensorflow",
            fake_tensorflow(True, present=1),
            FrameworkGpuInfo("1", "cuda", hidden_by="tf.config.set_visible_devices"),
        ),
        ("jax", fake_jax("gpu"), FrameworkGpuInfo("1", "rocm", ("card",))),
        ("jax", fake_jax(platforms="cpu"), FrameworkGpuInfo("1", "rocm", hidden_by="JAX_PLATFORMS=cpu")),
        ("jax", fake_jax(None), FrameworkGpuInfo("1", "rocm", cpus=0, error="too old")),
    ],
)
def test_the_probes_on_simulated_frameworks(framework, fake, sight, monkeypatch):
    monkeypatch.setattr(probes.metadata, "distributions", lambda: [Fake(name="jax_rocm7_plugin")])
    assert probes._ASK[framework](fake) == sight


def test_the_probe_of_simulated_drivers(tmp_path, monkeypatch):
    files = {}
    monkeypatch.setattr(probes, "glob", Fake(glob=lambda pattern: files.get(pattern[:11], [])))
    monkeypatch.setattr(probes, "os", Fake(path=Fake(exists=lambda path: path in files)))
    monkeypatch.setattr(probes, "sys", Fake(platform="linux"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert probes.ask_driver() is None
    for name, count in ("cpu", 0), ("gpu", 304):
        (tmp_path / name).write_text(f"cpu_cores_count 8\nsimd_count {count}\n")
    files |= {"/dev/kfd": [], "/sys/class/": [tmp_path / "cpu", tmp_path / "gpu"]}
    assert probes.ask_driver() == Driver("rocm", 1)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo '  MIG 1g'; echo 'GPU 1: B'")
    os.chmod(tmp_path / "nvidia-smi", 0o755)
    assert probes.ask_driver() == Driver("cuda", 2)
    files["/dev/nvidia"] = ["0", "1", "2"]
    assert probes.ask_driver() == Driver("cuda", 3)


@pytest.mark.slow
def test_the_command_asks_the_real_frameworks(capfd):
    found = report(capfd, "devices")["frameworks"]
    assert {name: each["device"] for name, each in found.items()} == {
        name: get_device(name).kind for name in probes.FRAMEWORKS
    }
