"""Which models there are, and where their ONNX files are kept."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import platformdirs

EXPORT_VERSION = 1
"""Raise this when a change to the export makes cached files stale."""


@dataclass(frozen=True)
class Model:
    """A pretrained model. One with no opset is published as ONNX, and is downloaded as it is."""

    repo: str
    kind: Literal["text", "decoder", "image"]
    layers: int
    opset: int | None = None


MODELS = {
    "minilm": Model("Xenova/all-MiniLM-L6-v2", "text", 6),
    "smollm2-opset18": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "decoder", 30, 18),
    "smollm2-opset23": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "decoder", 30, 23),
    "distilgpt2": Model("distilbert/distilgpt2", "decoder", 6, 18),
    "vit": Model("google/vit-base-patch16-224", "image", 12, 18),
}


def cache_folder() -> Path:
    """Where exported models are kept: ROWMAX_MODELS_DIR, else the user's cache folder."""
    return Path(os.environ.get("ROWMAX_MODELS_DIR") or platformdirs.user_cache_path("rowmax-models"))


def model_path(name: str, layers: int | None = None) -> Path:
    """The ONNX file of a model in MODELS, cut to its first `layers` layers; exported on first use."""
    if name not in MODELS:
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    model = MODELS[name]
    layers = model.layers if layers is None else layers
    if not 1 <= layers <= model.layers:
        raise ValueError(f"layers is {layers}, but {name} has 1 to {model.layers}")
    if model.opset is None:
        if layers != model.layers:
            raise ValueError(f"{name} is downloaded as ONNX, so it comes only with all {model.layers} layers")
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model.repo, "onnx/model.onnx"))

    tools = f"v{EXPORT_VERSION}-torch{version('torch')}-transformers{version('transformers')}"
    folder = cache_folder() / tools / f"{name}-{layers}"
    if not folder.exists():
        from models.export import export

        folder.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted or concurrent export must not leave half a model under the final name.
        scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=folder.parent))
        try:
            export(model, layers, scratch / "model.onnx")
            if not folder.exists():
                scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder / "model.onnx"
