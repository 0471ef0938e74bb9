from add_package.worker.gpu_advice import gpu_warnings


def test_idle_gpus_are_counted(monkeypatch):
    facts = {"gpus": ["cuda:0", "cuda:1"], "torch": "2.13.0", "built_for_cuda": True}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert gpu_warnings(2, facts, ["cuda:0", "cuda:1"]) == []
    hidden, unused = gpu_warnings(3, facts, ["cuda:0"])
    assert "3 NVIDIA GPUs, but CUDA_VISIBLE_DEVICES='0,1' leaves 1 idle" in hidden
    assert "1 of 2 GPUs are idle (cuda:1)" in unused
    assert (
        "CPU-only build"
        in gpu_warnings(1, {**facts, "gpus": [], "built_for_cuda": False}, ["cpu"])[0]
    )
