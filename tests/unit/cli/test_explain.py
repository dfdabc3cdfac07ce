import re
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import rowmax
from rowmax.api.compile import trace_mods
from rowmax.cli.block_map import BlockMap, Kind, Sequence
from rowmax.schedule import Tiling

DOCUMENT = np.repeat(np.arange(3), [40, 25, 35])
BIAS = np.where(np.arange(100) < 48, 0, np.where(np.arange(100) < 64, -1, -np.inf)).astype(np.float32)
VARIANTS = {
    "window": ({"causal": "bottom_right", "window": (30, 0)}, lambda h, q, k: (k <= q + 10) & (k >= q - 20)),
    "varlen": ({"form": "varlen", "causal": "bottom_right"}, lambda h, q, k: k <= q + 10),
    "paged": ({"form": "paged", "causal": "top_left", "layout": "bshd"}, lambda h, q, k: k <= q),
    "documents": (
        {"mask_mod": rowmax.mods.document_mask(DOCUMENT)},
        lambda h, q, k: DOCUMENT[q] == DOCUMENT[k],
    ),
    "by head": ({"mask_mod": lambda b, h, q, k: k < h * 20 + b}, lambda h, q, k: k < h * 20 + 2),
    "additive": ({"mask": "float32"}, lambda h, q, k: k < 64),
}


def share(text, name):
    return float(re.search(rf"{name}\D*([\d.]+)%", text)[1])


@pytest.mark.parametrize("name", VARIANTS)
def test_the_map_agrees_with_brute_force(name):
    options, keeps = VARIANTS[name]
    spec = rowmax.AttentionSpec(8, group=2, **options)
    mods, tables = trace_mods(None, spec.mask_mod)
    arrays = {**tables, "mask": BIAS.reshape(1, 1, 1, -1)}
    blocks = BlockMap(spec, mods, arrays, Sequence(90, 100, batch=2, kv_head=1), Tiling(16, 8, 4))
    rows, keys = np.indices((180, 100))
    kept = keeps(2 + rows % 2, rows // 2, keys)
    kinds = blocks.shares(180, 100).argmax(axis=-1)
    assert not kept[kinds == Kind.SKIPPED].any() and kept[kinds == Kind.FULL].all()
    assert {Kind.SKIPPED, Kind.PARTIAL, Kind.FULL} == set(kinds.flat)
    assert blocks.excluded_share() == pytest.approx(1 - kept.mean())
    assert blocks.shares()[0, 0, Kind.SKIPPED] == pytest.approx((kinds == Kind.SKIPPED).mean())
    assert (kinds == Kind.SKIPPED).mean() > 0.7 * (1 - kept.mean())


def test_the_kernel_skips_what_the_map_says():
    """A NaN in V spoils the rows that compute its block, if they weigh it, and never those that skip it."""
    spec = rowmax.AttentionSpec(8, group=1, causal=True, window=(40, 0))
    kernel = rowmax.compile(spec)
    found = re.search(
        r'name = "prefill".*?keys = (\d+).*?row_step = (\d+).*?rows = (\d+)', kernel.mlir("tiled")
    )
    keys, step, rows = map(int, found.groups())
    blocks = BlockMap(spec, trace_mods(None, None)[0], {}, Sequence(500, 500), Tiling(rows, keys, step))
    skipped = blocks.shares(500, 500).argmax(axis=-1) == Kind.SKIPPED
    q = np.ones((1, 1, 500, 8), np.float32)
    for key in (0, 130, 499):
        v = q.copy()
        v[0, 0, key] = np.nan
        spoilt = np.isnan(kernel(q, q, v)[0, 0, :, 0])
        assert spoilt.any() and not spoilt[skipped[:, key]].any()


def test_in_the_terminal(cli):
    text = cli("explain --causal --length 4096")
    assert 45 < share(text, "skipped") <= share(text, "excluded") == 50.0
    lines = [line[6:] for line in text.splitlines() if re.fullmatch(r"[ \d]{6}[·▒█]+", line)]
    assert lines[0].endswith("·" * 50) and lines[-1].startswith("█" * 50)
    assert re.search(r"schedule +prefill", text)
    assert re.search(r"schedule +decode", cli("explain --q-length 1 --group 4 --kv-lengths"))
    assert share(cli("explain --length 1"), "full") == 100


def test_a_narrow_band_shows_on_every_line(cli):
    text = cli("explain --window 3,3 --length 65536")
    assert len(re.findall(r"(?m)^[ \d]{6}·*[▒█]+·*$", text)) == 32


def test_png_of_a_mask_file(cli):
    np.save("mask.npy", np.tri(2048, dtype=bool))
    text = cli("explain --mask-file mask.npy --png map.png")
    assert "2048 queries x 2048 keys" in text and share(text, "skipped") > 40
    image = matplotlib.image.imread("map.png")[..., :3]
    height, width, _ = image.shape
    assert image[height * 3 // 4, width // 4].mean() < 0.5 < image[height // 4, width * 3 // 4].mean()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--causal --q-length 3 --kv-length 9", "ambiguous"),
        ("--length 0", "it must be from 1"),
        ("--length 16000000", "too many to map"),
        ("--mask bool", "--mask-file"),
        ("--mask-file mask.npy --length 9", "does not broadcast"),
        ("--mask-file mask.npy --mask f32", "bool"),
        ("--kv-heads 2 --at-head 2", "--at-head is 2"),
        ("--png map.jpg", "must end in .png"),
    ],
)
def test_mistakes(cli, flags, message):
    np.save("mask.npy", np.ones((4, 4), bool))
    cli.refuses(f"explain {flags}", message)
    assert [path.name for path in Path().iterdir()] == ["mask.npy"]
