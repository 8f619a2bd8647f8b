"""Live LoRA adapters across stages and shards."""

import numpy as np
import pytest
import tiny
from adapters import write_adapter

import modelbay

pytestmark = pytest.mark.cluster


def test_two_stages_of_two_shards_reply_as_one_process_does(tiny_llama, tmp_path, cluster):
    kinds = {"all": "_proj|lm_head", "some": "k_proj|up_proj"}
    folders = {
        name: write_adapter(tiny_llama, tmp_path / name, kind) for name, kind in kinds.items()
    }
    request = {"prompt": tiny.random_ids(70), "max_tokens": 0, "echo": True, "logprobs": 0}

    def scores(**options):
        with modelbay.Engine(
            tiny_llama, quantization="q0f32", lora_modules=folders, **options
        ) as engine:
            replies = [engine.completions.create(model=name, **request) for name in (None, *kinds)]
        return [reply.choices[0].logprobs.token_logprobs[1:] for reply in replies]

    split = {"pipeline_parallel_stages": 2, "tensor_parallel_shards": 2, "threads": 1}
    np.testing.assert_allclose(scores(ray_address=cluster.address, **split), scores(), atol=1e-4)
