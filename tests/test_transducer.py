"""Packing, in-flight decoding and the runtimes, on a small seeded Parakeet. On a GPU if there is one."""

import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from speech import AUDIO, HAS_TENSORRT, SAMPLES, run_command

from benchmarks.parakeet import save_random_model
from engines.embedded import Embedded, local_settings
from engines.errors import ConfigError
from engines.families import open_family
from engines.layouts import Packed, clip_numbers
from engines.options import Job, Options
from engines.runtimes import encoders
from engines.stages import encoder_stage, feature_stage
from engines.transcript import Transcript

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "subsampling_conv_channels": 8}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
CLIPS = [AUDIO[index % 5][4000:][:length] for index, length in enumerate(range(400, 60_000, 2333))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights are large enough for every part to matter, and some of its steps are blanks."""
    folder = save_random_model(tmp_path_factory.mktemp("parakeet"), False, **SMALL)
    weights, seeded = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in weights.items():
        if tensor.dim() > 1:
            weights[name] = torch.randn(tensor.shape, generator=seeded) / tensor[0].numel() ** 0.5
    weights["joint.head.bias"][:300], weights["joint.head.bias"][8192] = -100, 2.8
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def decode(pipeline, clip):
    return pipeline.run_stages(clip, Job(Options(), 0, 0, False, 0))


@given(st.lists(st.integers(1, 96), min_size=1, max_size=30), st.sampled_from([1, 8]))
def test_packing_keeps_clips_apart_and_gives_each_its_own_states(lengths, stride):
    def encoder(batch):
        present = batch[:, ::stride, 1] > 0
        assert clip_numbers(present).amax(1).sum() == len(lengths)
        for shift in (1, 2, 3):
            near, far = batch[:, ::stride, 0][:, shift:], batch[:, ::stride, 0][:, :-shift]
            assert ((near == far) | (near * far == 0)).all()
        return batch[:, ::stride]

    clips = [torch.tensor([index, 1.0]).expand(length, 2) for index, length in enumerate(lengths, 1)]
    for clip, states in zip(clips, Packed((96, 2), stride, 3).encode(encoder, clips), strict=True):
        assert torch.equal(states, clip[::stride])


def test_clips_that_queue_for_slots_or_lose_a_neighbour_decode_as_they_do_alone_on_a_cpu(model):
    async def crowd():
        tasks = [asyncio.create_task(decode(crowded, clip)) for clip in CLIPS for _ in range(2)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks[1::2]:
            task.cancel()
        return await asyncio.gather(*tasks[::2])

    settings = {"model": model, "precision": "fp32", "decoder.batch_size": 9}
    with (
        Embedded(local_settings(settings)) as crowded,
        Embedded(local_settings(settings | {"device": "cpu"})) as alone,
    ):
        results = [Transcript(decoded.segments) for decoded in asyncio.run(crowd())]
        expected = [Transcript(asyncio.run(decode(alone, clip)).segments) for clip in CLIPS]
    assert [each.text for each in results] == [each.text for each in expected]
    assert [word.start for word in results[-1].words] == [word.start for word in expected[-1].words]
    assert len({each.text for each in results}) > 20


def test_in_int8_batch_mates_change_no_bit_of_the_encoders_output(model):
    settings = local_settings({"model": model, "device": "cpu", "precision": "int8"})
    features, encoder = (stage(open_family(settings), settings) for stage in (feature_stage, encoder_stage))

    async def states(clips):
        return [output.tensor for output in await encoder([output.tensor for output in await features(clips)])]

    for clip, together in zip(CLIPS, asyncio.run(states(CLIPS)), strict=True):
        assert torch.equal(together, asyncio.run(states([clip]))[0])


def test_a_model_that_never_moves_on_is_made_to(tmp_path):
    folder = save_random_model(tmp_path, **SMALL)
    weights = load_file(folder / "model.safetensors")
    weights["joint.head.bias"][8193] = 1000
    save_file(weights, folder / "model.safetensors")
    with Embedded(local_settings({"model": str(folder)})) as pipeline:
        assert len(Transcript(asyncio.run(decode(pipeline, AUDIO[0][: 7 * 1280])).segments).tokens) == 7 * 10


def test_eval_keeps_the_language_of_its_data_from_a_model_that_takes_none(model, tmp_path):
    result = run_command("eval", SAMPLES, "--model", model, "--limit", 1, "--output-dir", tmp_path)
    assert (result.exit_code, "WER" in result.output) == (0, True)


def test_compare_runs_its_graph(model):
    result = run_command("compare", "--model", model, "--backend", "onnx", "--precision", "fp32", "--mark", "*.o_proj")
    assert (result.exit_code, result.output.count("o_proj")) == (0, 2)


@pytest.mark.skipif(not HAS_TENSORRT, reason="needs TensorRT or TensorRT-RTX")
def test_an_engine_is_built(model, tmp_path):
    settings = local_settings(
        {"model": model, "device": "cuda", "encoder_backend": "tensorrt", "engine_cache": tmp_path}
    )
    assert (
        "[-1, 3000, 129]" in encoders.tensorrt_engine(open_family(settings), settings).with_suffix(".json").read_text()
    )


@pytest.mark.parametrize("setting", [{"precision": "fp8"}, {"tensor_parallel": 2}])
def test_settings_that_are_only_for_whisper_are_refused(model, setting):
    with pytest.raises(ConfigError, match=f"{next(iter(setting))}.* is not for Parakeet"):
        open_family(local_settings({"model": model, **setting}))
