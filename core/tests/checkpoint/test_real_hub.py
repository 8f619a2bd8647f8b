import os

import tiny


def test_a_fetched_model_needs_no_network_and_no_torch(smollm):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    arguments = (
        "What is the capital of France?",
        "-q",
        "q8",
        "--temperature",
        0,
        "--max-tokens",
        8,
    )
    done = tiny.cli("run", f"HF://{tiny.SMOLLM}", *arguments, env=offline)
    assert "Paris" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "tvm_ffi" in imported
    assert not imported & {"tvm", "torch.nn", "transformers", "huggingface_hub.hf_api"}


def test_an_unreachable_hub_is_explained():
    done = tiny.cli("inspect", "some/model", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 1
    assert "some/model is not a folder here, and cannot be downloaded" in done.stderr
    assert "Traceback" not in done.stderr
