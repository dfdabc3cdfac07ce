"""Pretrained models give onnxruntime's outputs, for padded batches and several lengths from one compile."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx_graphs import assert_close, session

import rowmax_runtime
from models import (
    CONVERTED,
    MODELS,
    as_near_as,
    decoder_feeds,
    generate,
    image_feeds,
    model_path,
    speech_feeds,
    text_feeds,
)
from rowmax.errors import ArgumentError
from rowmax.onnx import InferenceSession, fuse

pytestmark = pytest.mark.filterwarnings("error:the attention .* runs unfused")

EXPORTED = [name for name, model in MODELS.items() if model.opset]
WHOLE = [pytest.param(name, MODELS[name].layers, marks=pytest.mark.full) for name in EXPORTED]
PROMPT = [504, 3575, 282, 4649, 314]


@pytest.fixture(scope="module")
def minilm():
    return InferenceSession(model_path("minilm"))


def test_minilm(minilm):
    assert minilm.report.counts["mha"] == 6
    peer = session(model_path("minilm"))
    for lengths in ([1], [9, 4, 0], [150, 33]):
        feeds = text_feeds(lengths)
        assert_close(minilm.run(None, feeds), peer.run(None, feeds), 2e-5)
    for ours, theirs in zip(
        minilm.get_inputs() + minilm.get_outputs(), peer.get_inputs() + peer.get_outputs(), strict=True
    ):
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)


def test_weights_are_saved_with_the_model(minilm, tmp_path):
    minilm.save(path := tmp_path / "minilm.vmfb")
    feeds = text_feeds([6, 2])
    (expected,) = minilm.run(None, feeds)
    np.testing.assert_array_equal(rowmax_runtime.load(path)(**feeds), expected)
    np.testing.assert_array_equal(InferenceSession(path).run(None, feeds)[0], expected)


def test_a_model_may_be_dropped_right_after_a_run(minilm, tmp_path):
    """A worker may still hold the weights then, and must not be the one to free Python's objects."""
    minilm.save(path := tmp_path / "minilm.vmfb")
    program = """
import sys, time, numpy as np
from rowmax_runtime.kernel import Kernel, read
contents, tokens, results = read(sys.argv[1]), np.ones((2, 6), np.int64), set()
for _ in range(200):
    results.add(Kernel(contents)(tokens, tokens, tokens * 0).tobytes())
    time.sleep(0.002)
assert len(results) == 1
"""
    subprocess.run(
        [sys.executable, "-c", program, path], env={**os.environ, "PYTHONMALLOC": "debug"}, check=True
    )


def test_tokens_and_lengths_that_the_model_has_no_rows_for(minilm):
    feeds = text_feeds([4])
    for token in (30522, -30523, 2**40):
        with pytest.raises(ArgumentError, match="'input_ids' holds an index outside the 30522 entries"):
            minilm.run(None, feeds | {"input_ids": np.full((1, 4), token)})
    with pytest.raises(ArgumentError, match="broadcast"):
        minilm.run(None, text_feeds([513]))
    assert np.isfinite(minilm.run(None, feeds)[0]).all()


@pytest.mark.full
@pytest.mark.parametrize(("name", "layers", "expand"), [("minilm", 6, False), ("smollm2-opset18", 2, True)])
def test_a_session_takes_what_fuse_wrote(name, layers, expand):
    peer = session(path := model_path(name, layers))
    feeds = text_feeds([9, 4]) if name == "minilm" else decoder_feeds(peer, 9, 3, (0, 4))
    ours = InferenceSession(fuse(path, expand=expand)[0])
    assert_close(ours.run(None, feeds), peer.run(None, feeds), 2e-4)


@pytest.mark.quick("opset23")
@pytest.mark.parametrize(("name", "layers"), [*((name, 2) for name in EXPORTED), *WHOLE])
def test_exported_models(name, layers):
    path = model_path(name, layers)
    ours, peer = InferenceSession(path), session(path)
    assert ours.report.counts["mha"] == layers
    # Thirty layers amplify rounding: one ulp in SmolLM2's cache moves onnxruntime's own logits by 6e-4.
    tolerance = 2e-3 if layers == 30 else 2e-4
    assert not ours.report.slow_nodes
    if make_feeds := {"image": image_feeds, "speech": speech_feeds}.get(MODELS[name].kind):
        for feeds in map(make_feeds, (1, 2)):
            assert_close(ours.run(None, feeds), peer.run(None, feeds), tolerance)
        return
    for seq, past, padding in [(9, 0, (0, 4)), (1, 200, (3, 0, 150)), (70, 5, (0, 6)), (1, 0, (0,))]:
        feeds = decoder_feeds(peer, seq, past, padding)
        outputs = ours.run(None, feeds)
        kept = [array.copy() for array in outputs]
        ours.run(None, decoder_feeds(peer, seq, past, padding, seed=1))
        assert_close(outputs, kept, 0)
        assert_close(outputs, peer.run(None, feeds), tolerance)
    with pytest.raises(ArgumentError, match="holds an index outside 'attention_mask'"):
        ours.run(None, decoder_feeds(peer, 3, 4) | {"attention_mask": np.ones((1, 3), np.int64)})
    count = 32 if layers > 2 else 4
    assert generate(ours, PROMPT, count) == generate(peer, PROMPT, count)


@pytest.mark.full
@pytest.mark.parametrize("name", ["minilm-int8", *CONVERTED])
def test_what_onnxruntimes_tools_write(name):
    family = name.partition("-")[0]
    origin, layers = {"minilm": ("minilm", None), "smollm2": ("smollm2-4bit", 2)}.get(
        family, ("whisper-encoder", 1)
    )
    ours, peer = InferenceSession(model_path(name, layers)), session(model_path(name, layers))
    assert not ours.report.slow_nodes
    if family == "smollm2":
        batches = [decoder_feeds(peer, *step) for step in [(9, 0, (0, 4)), (1, 200, (3, 0)), (70, 5, (0,))]]
    else:
        batches = [text_feeds([9, 4, 1]), text_feeds([150])] if family == "minilm" else [speech_feeds(1)]
    exact = session(model_path(origin, layers))
    for feeds in batches:
        if name.endswith(("int8", "qdq")):
            assert as_near_as(peer.run(None, feeds)[0], exact.run(None, feeds)[0])(ours.run(None, feeds)[0])
        else:
            assert_close(ours.run(None, feeds), peer.run(None, feeds), 2e-4)
