"""`recomp plan` on configs that older and newer versions of transformers saved."""

import json

import pytest

from recomp_plugin import Options
from recomp_plugin.offline.hub import plan_from_config

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 128,
}


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_saved_dtype_counts_under_either_name(tmp_path, key):
    def plan(saved, dtype=None):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | saved))
        forecast = plan_from_config(str(tmp_path), Options(), seq=32, dtype=dtype)
        return forecast.title, forecast.to_dict()["activation_peak_bytes"]

    half, single = plan({key: "bfloat16"}), plan({})
    assert half == plan({}, "bfloat16")
    assert single == plan({key: "bfloat16"}, "float32")
    assert half[1] < single[1]
