"""Whole ONNX models with dynamic shapes, against onnxruntime, OpenVINO and stock IREE."""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import onnxruntime

from benchmarks import openvino_peer
from benchmarks.harness import OURS, Bench, Case, close_to, geometric_mean, lowest
from benchmarks.peers import aligned
from models import MODELS, as_near_as, decoder_feeds, image_feeds, model_path, speech_feeds, text_feeds
from models.feeds import Feeds
from rowmax import toolchain
from rowmax.errors import CompileError
from rowmax.onnx import InferenceSession
from rowmax.target import Target
from rowmax_runtime import devices

PEER, OPTIMISED, STOCK = "onnxruntime", "ort optimised", "stock IREE"
SENTENCES = [(1, 32), (1, 128), (1, 512), (4, 64), (8, 32), (8, 128), (8, 512)]
"""Batch sizes and lengths."""
PROMPTS, CACHES = (32, 128, 512), (32, 256, 1000)
_TOLERANCE = 2e-3


class _Model:
    """The contenders for one model, each made when a case first needs it.

    A model that rounds its activations to integers is checked by the `exact` one that it was made from.
    onnxruntime also runs any `optimised` one, which its own optimizer made of this one.
    """

    def __init__(
        self,
        bench: Bench,
        name: str,
        *,
        with_stock: bool = True,
        exact: str | None = None,
        optimised: str | None = None,
    ) -> None:
        self._bench, self._name, self._with_stock = bench, name, with_stock
        self._exact, self._optimised = (None if x is None else _Model(bench, x) for x in (exact, optimised))

    @functools.cached_property
    def peer(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._bench.threads
        return onnxruntime.InferenceSession(str(model_path(self._name)), options)

    @functools.cached_property
    def _ours(self) -> InferenceSession:
        return InferenceSession(model_path(self._name), progress=self._bench.progress)

    @functools.cached_property
    def _openvino(self) -> Callable[[Feeds], Any] | None:
        try:
            return openvino_peer.compiled(model_path(self._name), self._bench.threads)
        except RuntimeError:  # It lacks some of onnxruntime's own operators.
            return None

    @functools.cached_property
    def _stock(self) -> Callable[[list[Any]], Any] | None:
        self._bench.progress(f"compiling {self._name} with stock IREE")
        try:
            return stock_iree(model_path(self._name), upgrade=MODELS[self._name].opset is None)
        except (CompileError, subprocess.CalledProcessError):
            return None

    def time(self, name: str, make_feeds: Callable[..., Feeds]) -> list[Case]:
        """The case, if it is wanted. `make_feeds` gets onnxruntime's session."""
        if not self._bench.wants(name):
            return []
        feeds = make_feeds(self.peer)
        calls: dict[str, Callable[[], Any]] = {
            OURS: lambda: self._ours.run(None, feeds)[0],
            PEER: lambda: self.peer.run(None, feeds)[0],
        }
        if (optimised := self._optimised) is not None:
            calls[OPTIMISED] = lambda: optimised.peer.run(None, feeds)[0]
        if self._openvino is not None:
            calls[openvino_peer.NAME] = functools.partial(self._openvino, feeds)
        if (stock := self._stock if self._with_stock else None) is not None:
            calls[STOCK] = lambda: stock([feeds[entry.name] for entry in self.peer.get_inputs()])
        check = close_to(calls[PEER](), _TOLERANCE)
        if self._exact is not None:
            check = as_near_as(calls[PEER](), self._exact.peer.run(None, feeds)[0])
        case = self._bench.case(name, calls, check=check)
        if missing := {openvino_peer.NAME, *[STOCK] * self._with_stock} - calls.keys():
            case.notes["did not compile"] = ", ".join(sorted(missing))
        return [case]

    def time_opening(self, name: str) -> list[Case]:
        """A second session on the model, from the disk cache."""
        if not self._bench.wants(name):
            return []
        path, names = model_path(self._name), [entry.name for entry in self._ours.get_inputs()]
        calls = {OURS: lambda: InferenceSession(path), PEER: lambda: onnxruntime.InferenceSession(str(path))}
        return [self._bench.case(name, calls, check=lambda x: [y.name for y in x.get_inputs()] == names)]


def stock_iree(path: Path, *, upgrade: bool = False) -> Callable[[list[Any]], Any]:
    """The model through IREE's own importer and compiler, as a function that gives its first output."""
    with tempfile.TemporaryDirectory() as folder:
        text, archive = Path(folder, "model.mlir"), Path(folder, "weights.irpa")
        command = [sys.executable, "-m", "iree.compiler.tools.import_onnx", str(path), "-o", str(text)]
        command += ["--externalize-params", "--save-params-to", str(archive)]
        subprocess.run([*command, *(["--opset-version", "17"] if upgrade else [])], check=True)
        vmfb = toolchain.compile_module(
            text.read_text(), Target.parse("cpu"), extra_flags=["--iree-opt-level=O2"]
        )
        weights = rt.ParameterIndex()
        weights.load(str(archive))
        instance, device = rt.VmInstance(), devices.cpu(None)
        module = rt.VmModule.copy_buffer(instance, vmfb)
        provider = rt.create_io_parameters_module(instance, weights.create_provider(scope="model"))
        context = rt.VmContext(instance, [provider, rt.create_hal_module(instance, device), module])
    name = next(name for name in module.function_names if "$" not in name and not name.startswith("__"))
    function = rt.FunctionInvoker(context, device, module.lookup_function(name))

    def call(inputs: list[Any]) -> Any:
        outputs = function(*inputs)
        return np.asarray(outputs[0] if isinstance(outputs, tuple) else outputs)

    return call


def _next_token_feeds(session: Any, past: int) -> Feeds:
    """With the model's own cache. On a random one, a change of one ulp moves the logits by the tolerance."""
    feeds = decoder_feeds(session, seq=1, past=past)
    slots = [entry.name.replace("present.", "past.") for entry in session.get_outputs()[1:]]
    present = session.run(None, decoder_feeds(session, seq=past))[1:]
    return feeds | {slot: aligned(array) for slot, array in zip(slots, present, strict=True)}


def run(bench: Bench) -> None:
    model, sentences = _Model(bench, "minilm", optimised="minilm-optimised"), []
    for batch, length in SENTENCES:
        feeds = text_feeds([length] * batch)
        sentences += model.time(f"MiniLM {batch} x {length}", lambda _, feeds=feeds: feeds)
    everything, opening = list(sentences), model.time_opening("MiniLM opened again")
    decoders = {}
    for name, label in (("smollm2-opset18", "SmolLM2"), ("distilgpt2", "distilgpt2")):
        model, prefill, decode = _Model(bench, name), [], []
        for length in PROMPTS:
            prefill += model.time(f"{label} prefill {length}", functools.partial(decoder_feeds, seq=length))
        for past in CACHES:
            decode += model.time(
                f"{label} decode after {past}", functools.partial(_next_token_feeds, past=past)
            )
        opening += model.time_opening(f"{label} opened again")
        decoders[label] = prefill, decode
        everything += prefill + decode
    everything += _Model(bench, "vit").time("ViT 1 image", lambda _: image_feeds(1))

    bench.goal("against stock IREE, worst case", lowest(_ratios(everything, STOCK)), 1.5)
    bench.goal("opening again against onnxruntime, worst model", lowest(_ratios(opening, PEER)), 1.0)
    speedups = [case.speedup for case in sentences]
    bench.goal("MiniLM against the fastest peer, geometric mean", geometric_mean(speedups), 1.4)
    bench.goal("MiniLM against the fastest peer, worst shape", lowest(speedups), 1.0)
    for what, cases, limit in zip(("prefill", "decode"), decoders["SmolLM2"], (1.1, 1.3), strict=True):
        bench.goal(
            f"SmolLM2 {what} against onnxruntime, geometric mean", geometric_mean(_ratios(cases, PEER)), limit
        )
    _converted(bench)


def _converted(bench: Bench) -> None:
    """Optimised and quantised files, and Whisper's encoder. All contenders open the same file."""
    for name, label, exact in (
        ("minilm-int8", "int8 MiniLM", "minilm"),
        ("minilm-optimised", "optimised MiniLM", None),
        ("minilm-optimised-int8", "optimised int8 MiniLM", "minilm"),
    ):
        model, cases = _Model(bench, name, with_stock=False, exact=exact), []
        for batch, length in SENTENCES[:3] + SENTENCES[-2:-1]:
            feeds = text_feeds([length] * batch)
            cases += model.time(f"{label} {batch} x {length}", lambda _, feeds=feeds: feeds)
        bench.goal(f"{label} against onnxruntime, worst shape", lowest(_ratios(cases, PEER)), 1.0)
    for name, label, exact in (
        ("smollm2-4bit", "4-bit SmolLM2", None),
        ("smollm2-4bit-int8", "4-bit SmolLM2 at accuracy level 4", "smollm2-4bit"),
    ):
        model, cases = _Model(bench, name, with_stock=False, exact=exact), []
        model.time(f"{label} prefill {PROMPTS[1]}", functools.partial(decoder_feeds, seq=PROMPTS[1]))
        for past in CACHES:
            cases += model.time(
                f"{label} decode after {past}", functools.partial(_next_token_feeds, past=past)
            )
        bench.goal(f"{label} decode against onnxruntime, worst case", lowest(_ratios(cases, PEER)), 1.0)
    model = _Model(bench, "whisper-encoder", with_stock=False)
    cases = model.time("whisper-tiny encoder, 30 s", lambda _: speech_feeds(1))
    bench.goal("whisper-tiny encoder against onnxruntime", lowest(_ratios(cases, PEER)), 1.2)


def _ratios(cases: list[Case], peer: str) -> list[float]:
    return [case.seconds[peer] / case.seconds[OURS] for case in cases if peer in case.seconds]
