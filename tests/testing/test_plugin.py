"""The pytest plugin, as a user's suite meets it. Every GPU here is simulated."""

import pytest

from tensorgen.testing import simulated_gpus

# pytester forgets the modules that a run imports, and a framework cannot be imported twice in one process.
for framework in "jax", "tensorflow", "torch":
    pytest.importorskip(framework)

SUITE = """
    import pytest

    def test_any(tensorgen_device, request):
        assert tensorgen_device.kind in request.node.name

    @pytest.mark.tensorgen_framework("jax")
    def test_jax(tensorgen_device):
        assert tensorgen_device.framework == "jax"

    def test_unrelated():
        assert 1 + 1 == 2
"""


@pytest.mark.parametrize(
    ("machine", "asked", "passed", "failed"),
    [
        ({"cards": 0}, "", "any[cpu] jax[cpu]", ""),
        ({}, "", "any[cpu] any[gpu] jax[cpu] jax[gpu]", ""),
        ({"jax": None}, "", "any[cpu] any[gpu] jax[cpu]", ""),
        ({}, "cpu", "any[cpu] jax[cpu]", ""),
        ({"platform": "rocm"}, "GPU", "any[gpu] jax[gpu]", ""),
        ({"jax": 0}, "gpu", "any[gpu]", "jax[gpu]"),
        ({"cards": 0}, "gpu", "", "any[gpu] jax[gpu]"),
        ({"cards": 0}, "both", "any[cpu] jax[cpu]", "any[gpu] jax[gpu]"),
        ({"cards": 0}, "gpu, cpu", "any[cpu] jax[cpu]", "any[gpu] jax[gpu]"),
    ],
)
def test_a_test_is_made_for_each_device_and_a_missing_one_fails(pytester, monkeypatch, machine, asked, passed, failed):
    monkeypatch.setenv("TENSORGEN_TEST_DEVICES", asked)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pytester.makepyfile(SUITE)
    with simulated_gpus(**machine):
        outcomes = pytester.inline_run("-m", "tensorgen_device", "--strict-markers").listoutcomes()
    assert [" ".join(each.nodeid.partition("::test_")[2] for each in some) for some in outcomes] == [passed, "", failed]


def test_a_misspelt_device_fails_the_run(pytester, monkeypatch):
    monkeypatch.setenv("TENSORGEN_TEST_DEVICES", "gup")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_inprocess()
    assert result.ret
    assert "must be cpu, gpu or cpu,gpu, not 'gup'" in result.stdout.str()


def test_workers_left_behind_fail_only_on_request_and_nothing_heavy_is_imported(pytester, shards):
    pytester.makepyfile(
        f"""
        import sys
        kept = []

        def test_cost():
            assert not {{"keras", "tensorflow", "torch", "jax", "h5py", "zmq"}} & set(sys.modules)

        def leak():
            from tensorgen import Loader
            return Loader({str(shards[0])!r}, num_workers=1)

        def test_not_asked():
            kept.append(leak())
            assert kept[0].worker_pids

        def test_forgotten(tensorgen_no_leaks):
            assert leak().worker_pids

        def test_leaks(tensorgen_no_leaks):
            kept.append(leak())
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=4, errors=1)
    result.stdout.fnmatch_lines(["*teardown of test_leaks*", "The test left 1 tensorgen workers running*"])


def test_a_mark_on_one_parameter_says_whose_gpu_counts(pytester, monkeypatch):
    monkeypatch.delenv("TENSORGEN_TEST_DEVICES", raising=False)
    pytester.makepyfile(
        """
        import pytest

        marked = [pytest.param(name, marks=pytest.mark.tensorgen_framework(name)) for name in ("jax", "torch")]

        @pytest.mark.parametrize("_", marked)
        def test_it(_, tensorgen_device):
            assert (tensorgen_device.framework, tensorgen_device.kind) != ("jax", "gpu")
        """
    )
    with simulated_gpus(jax=None):
        pytester.runpytest_inprocess().assert_outcomes(passed=3)
